"""Names the card and the compilers, and runs the self-checks of the kernels that use `wgmma` on Hopper."""

import torch
import triton

from vadfast.kernels.selfcheck.steps import check_fused, check_steps
from vadfast.kernels.triton.ops import TritonOps
from vadfast.kernels.triton.steps import WIDE_CHECK, TritonSteps


def main() -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CUDA {torch.version.cuda}")
    print(f"Triton {triton.__version__}, ptxas {triton.knobs.nvidia.ptxas.version}")
    # Not through `select`, which would first compile and check every other kernel.
    steps = TritonSteps(TritonOps(), most_programs=2)
    check_steps(steps, device)
    check_fused(steps, device, *WIDE_CHECK)
    print("The tile kernels and the wide ones match the reference")


if __name__ == "__main__":
    main()
