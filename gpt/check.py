"""Checks on one GPU that training on several ranks, and in FP8, follows training on one.

    python gpt/check.py path/to/nccl-gpt TEXT

It starts the trainer alone, with plain variables, under mpirun and under torchrun, so it needs
both launchers. The trainer itself fails if the ranks' checksums differ.
"""

import argparse
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

# Exact runs differ only in the order of their f32 sums.
EXACT_TOLERANCE = 0.002
FP8_TOLERANCE = 0.01


def output(command: list[str], variables: dict[str, str]) -> str:
    result = subprocess.run(
        command,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        text=True,
        timeout=600,
        check=False,
    )
    if result.returncode != 0:
        sys.exit(
            f"{result.stdout}\n{' '.join(command)} ended with status {result.returncode}"
        )
    return result.stdout


def with_variables(command: list[str], ranks: int) -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = {
            "WORLD_SIZE": str(ranks),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(probe.getsockname()[1]),
        }
    with ThreadPoolExecutor(ranks) as pool:
        return "".join(
            pool.map(
                lambda rank: output(command, job | {"RANK": str(rank)}), range(ranks)
            )
        )


def with_mpirun(command: list[str], ranks: int) -> str:
    mpirun = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        "-np",
        str(ranks),
    ]
    return output([*mpirun, *command], {})


def with_torchrun(command: list[str], ranks: int) -> str:
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    return output([*torchrun, "--no-python", f"--nproc-per-node={ranks}", *command], {})


def losses(title: str, log: str) -> list[float]:
    """Every logged loss; the last is the held-out one."""
    print(f"== {title}\n{log}", flush=True)
    return [float(loss) for loss in re.findall(r"loss (\S+)", log)]


def within(
    title: str, found: list[float], expected: list[float], tolerance: float
) -> bool:
    gap = max(abs(a / b - 1) for a, b in zip(found, expected, strict=True))
    print(
        f"{title}: {gap:.4%}, {'within' if gap <= tolerance else 'BEYOND'} {tolerance:.1%}"
    )
    return gap <= tolerance


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("nccl_gpt")
    parser.add_argument("text")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    trainer = [args.nccl_gpt, args.text, "--share-gpu"]
    tiny = [*trainer, "--steps", str(args.steps)]

    one = losses("one rank", output(tiny, {}))
    two = losses("two ranks, plain variables", with_variables(tiny, 2))
    fp8 = losses("two ranks, FP8", with_variables([*tiny, "--wire", "fp8"], 2))
    three = losses("three ranks, mpirun", with_mpirun(tiny, 3))
    large = [*trainer, "--size=gpt2", "--steps=20", "--log-every=5", "--batch=8"]
    large_one = losses("124M, one rank", output(large, {}))
    large_two = losses("124M, two ranks, torchrun", with_torchrun(large, 2))
    large_fp8 = losses(
        "124M, two ranks, FP8, torchrun", with_torchrun([*large, "--wire=fp8"], 2)
    )

    learned = all(run[-1] < 0.7 * run[0] for run in [one, large_one, large_fp8])
    print(f"the losses {'fell' if learned else 'DID NOT FALL'}")
    checks = [
        within("two ranks against one, largest gap", two, one, EXACT_TOLERANCE),
        within("three ranks against one, largest gap", three, one, EXACT_TOLERANCE),
        within(
            "FP8 against exact, last and held-out loss",
            fp8[-2:],
            two[-2:],
            FP8_TOLERANCE,
        ),
        within("124M, two ranks against one", large_two, large_one, EXACT_TOLERANCE),
        within("124M, FP8 against exact", large_fp8, large_two, FP8_TOLERANCE),
    ]
    return int(not (learned and all(checks)))


if __name__ == "__main__":
    sys.exit(main())
