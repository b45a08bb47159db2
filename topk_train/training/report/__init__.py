"""`report.html`: one offline file on a finished run."""

from topk_train.training.report.page import write_report

__all__ = ["write_report"]
