"""The kernels in Triton. Importing this needs Triton, which PyTorch's builds for CUDA bring along."""

from torch import Tensor, nn

from dsparkd.torch_drafter.gpu.attention import attend
from dsparkd.torch_drafter.gpu.experts import project_by_choice
from dsparkd.torch_drafter.gpu.pointwise import activate, norm_and_rotate
from dsparkd.torch_drafter.gpu.scoring import score
from dsparkd.torch_drafter.kernels import Kernels


class TritonKernels(Kernels):
    """None of them waits for the device, and their launches depend on shapes alone, so a graph can hold them."""

    name = "triton"
    norm_and_rotate = staticmethod(norm_and_rotate)
    activate = staticmethod(activate)
    attend = staticmethod(attend)
    project_by_choice = staticmethod(project_by_choice)
    score = staticmethod(score)

    def add_projection(self, residual: Tensor, projection: nn.Linear, inputs: Tensor) -> Tensor:
        """cuBLAS adds its product to the residual as it writes it."""
        residual.view(-1, projection.out_features).addmm_(inputs.flatten(0, -2), projection.weight.T)
        return residual if projection.bias is None else residual.add_(projection.bias)
