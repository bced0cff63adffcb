"""Data-parallel training over MPI and NCCL. Without a launcher, neither is imported."""
