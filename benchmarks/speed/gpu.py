"""Training beside transformers on a GPU. It needs neither Ray nor MLflow.

python -m benchmarks.speed.gpu
"""

import torch

from benchmarks.speed.training import print_twins
from nightloop.training.hardware import Hardware


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU.")
    hardware = Hardware.take(threads=1, gpu=0)
    print(hardware.describe())
    for batch in (2, 32):
        print_twins(hardware, batch, count=5)


if __name__ == "__main__":
    main()
