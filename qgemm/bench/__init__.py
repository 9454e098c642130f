"""`qgemm bench`: qgemm beside its peers. Only this package calls other GEMM libraries."""
