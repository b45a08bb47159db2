"""One rank's part of the train command. As a program, it is what the launcher starts for `trainer.devices=N`."""

import json
import os
import signal
import sys
import traceback

from omegaconf import DictConfig, OmegaConf

from topk_train.cli.fast_imports import import_lightning
from topk_train.cli.main import explain, log_to_stderr
from topk_train.cli.summary import summary
from topk_train.parallel.launcher import receive_task, report_failure


def train_rank(config: DictConfig, overrides: list[str], *, is_first: bool) -> None:
    import_lightning()
    from topk_train.cli.fitting import train

    result = train(config, overrides)
    if is_first:
        print(summary(config, result.metrics))


def main() -> None:
    log_to_stderr()
    try:
        task = json.loads(receive_task())
        config = OmegaConf.create(task["config"])
        OmegaConf.set_struct(config, True)
        train_rank(config, task["overrides"], is_first=os.environ["RANK"] == "0")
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
