"""A trained model, whose activations have the outliers that random weights lack."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE

import qgemm.torch as qt

transformers = pytest.importorskip("transformers")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# From Python's manual. Rounding to bf16 alone moves the loss of one short text by 1%.
TEXTS = [text for _, text in sorted(topics.items()) if len(text) > 1000][:8]


def test_the_loss_stays_and_a_saved_model_reloads_whole(tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    try:
        stock = load(MODEL, dtype=torch.bfloat16).to(DEVICE)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    ids = tokenizer(TEXTS, return_tensors="pt", truncation=True, max_length=48).input_ids.to(DEVICE)
    ours = qt.accelerate(copy.deepcopy(stock))
    with torch.no_grad():
        exact = copy.deepcopy(stock).float()(ids).logits.log_softmax(-1)
        inferred, usual = (model(ids, labels=ids) for model in (ours, stock))
    for loss in (inferred.loss, ours(ids, labels=ids).loss):  # training fuses the loss too
        assert loss.item() == pytest.approx(usual.loss.item(), rel=0.005)
    divergences = [
        F.kl_div(x.logits.float().log_softmax(-1), exact, reduction="sum", log_target=True)
        for x in (inferred, usual)
    ]
    assert divergences[0] < 1.5 * divergences[1]

    ours.save_pretrained(tmp_path)
    loaded, report = load(tmp_path, output_loading_info=True)
    assert type(loaded) is type(stock) and not any(report.values())
    torch.testing.assert_close(loaded.to(DEVICE).state_dict(), stock.state_dict(), rtol=0, atol=0)
