"""The evaluation report: one HTML page that needs no network, with the same figures as JSON and CSV."""

from histovote.evaluation.report.main_figures import figure_lines
from histovote.evaluation.report.writing import REPORT_FOLDER, stored_page, write_report

__all__ = ["REPORT_FOLDER", "figure_lines", "stored_page", "write_report"]
