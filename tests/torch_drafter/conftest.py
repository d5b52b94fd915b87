import torch

# The models are tiny, and on a busy machine threads would only wait for each other.
torch.set_num_threads(1)
