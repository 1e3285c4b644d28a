"""Names the card and the compilers, and runs the tile kernels' self-check."""

import torch
import triton

from vadfast.kernels.selfcheck.steps import check_steps
from vadfast.kernels.triton.ops import TritonOps
from vadfast.kernels.triton.steps import TritonSteps


def main() -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CUDA {torch.version.cuda}")
    print(f"Triton {triton.__version__}, ptxas {triton.knobs.nvidia.ptxas.version}")
    # Not through `select`, which would first compile and check every other kernel.
    check_steps(TritonSteps(TritonOps(), most_programs=2), device)
    print("The tile kernels match the reference")


if __name__ == "__main__":
    main()
