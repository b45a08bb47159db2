"""Times fresh processes side by side: a model's first answer, and importing torch.

python scripts/bench_first_answer.py RUN/model [--text "green tea"]
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections import defaultdict

LIBRARY = "import sys; from topk_train import Predictor; Predictor.load(sys.argv[1]).predict([sys.stdin.read()])"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_dir", help="a model of texts")
    parser.add_argument("--text", default="How long should green tea steep?")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    commands = {
        "import torch": ["-c", "import torch"],
        "Predictor": ["-c", LIBRARY, arguments.model_dir],
        "predict": ["-m", "topk_train", "predict", f"model_dir={arguments.model_dir}", "input=-"],
    }
    seconds = defaultdict(list)
    for _ in range(1 + arguments.rounds):  # The first round fills the file cache, and does not count.
        for name, command in commands.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, *command], input=arguments.text.encode(), capture_output=True, check=True)
            seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    print("| whole process | median s | ÷ importing torch |\n|---|---|---|")
    for name, median in medians.items():
        print(f"| {name} | {median:.2f} | {median / medians['import torch']:.2f} |")


if __name__ == "__main__":
    main()
