"""`report.html`: one offline file on a finished run."""

from topk_train.reports.html.page import write_report

__all__ = ["write_report"]
