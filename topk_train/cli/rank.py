"""One rank's part of the train command. As a program, it is what the launcher starts for `trainer.devices=N`."""

import json
import os
import signal
import sys
import traceback

from topk_train.cli.main import explain, log_to_stderr
from topk_train.cli.start_up import import_lightning
from topk_train.cli.summary import summary
from topk_train.parallel.launcher import receive_task, report_failure
from topk_train.training.config import TrainConfig


def run_rank(config: TrainConfig, *, is_first: bool) -> None:
    """Train in `config.output_dir`. The first rank prints the results."""
    import_lightning()
    from topk_train.reports.html import write_report
    from topk_train.training.fit import fit

    model = fit(config, write_report=write_report)
    if is_first:
        print(summary(config, model.metrics))


def main() -> None:
    """Receive the settings from the launcher, train, and leave any failure for the launcher to show."""
    log_to_stderr()
    try:
        run_rank(TrainConfig.from_tree(json.loads(receive_task())), is_first=os.environ["RANK"] == "0")
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # It comes from the terminal, and again from the launcher.
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        message = None if os.environ.get("TOPK_TRAIN_DEBUG") else explain(error)
        report_failure(message or traceback.format_exc(), is_mistake=message is not None)
        sys.stderr.flush()
        os._exit(1)  # An orderly exit could wait for ranks that are inside a collective.


if __name__ == "__main__":
    main()
