"""`torch.compile`. These files import Dynamo, which is slow, so only a compilation loads them."""
