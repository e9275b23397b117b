"""A report's main figures: for a card's `metrics`, and for the terminal."""

from collections.abc import Mapping
from typing import Any

from histovote.evaluation.intervals import Estimate
from histovote.evaluation.predictions import COLOUR, MODEL
from histovote.evaluation.report.contents import Report


def summarise(report: Report) -> dict[str, Any]:
    model, served = report.metrics[MODEL], report.served
    kappa, cases = model.weighted_kappa or Estimate(), report.by_case
    accuracies = {name: metrics.accuracy.value for name, metrics in report.metrics.items()}

    def of_kind(prefix: str) -> dict[str, float | None]:
        return {name.removeprefix(prefix): value for name, value in accuracies.items() if name.startswith(prefix)}

    return {
        "tiles": report.tiles,
        "groups": report.groups,
        "split": report.split,
        "fusion": report.fusion,
        "accuracy": model.accuracy.value,
        "accuracy_interval": _interval(model.accuracy),
        "balanced_accuracy": model.balanced_accuracy.value,
        "f1": model.macro["f1"].value,
        "auc": model.macro["auc"].value,
        "ece": model.ece.value,
        "weighted_kappa": kappa.value,
        "weighted_kappa_interval": _interval(kappa),
        "cases": cases and cases.cases,
        "case_accuracy": cases and cases.accuracy.value,
        "case_accuracy_interval": cases and _interval(cases.accuracy),
        "strict_accuracy": served.strict_accuracy.value,
        "coverage": served.coverage.value,
        "confident_accuracy": served.confident_accuracy.value,
        **{verdict: share.value for verdict, share in served.verdicts.items()},
        "rules": of_kind("rule:"),
        "members": of_kind("member:"),
        "baselines": of_kind("baseline:"),
        "colour_baseline": accuracies.get(COLOUR),
        "runs": {run.name: run.accuracy for run in [*report.runs, *report.repeats]},
        "lacking": {run.name: run.lacks for run in [*report.runs, *report.repeats] if run.lacks},
        "caveats": report.caveats,
    }


def _interval(estimate: Estimate) -> list[float | None] | None:
    return None if estimate.low is None else [estimate.low, estimate.high]


def figure_lines(figures: Mapping[str, Any]) -> list[str]:
    """What `write_report` returned, as lines of text."""

    def share(key: str) -> str:
        return "n/a" if figures[key] is None else f"{figures[key]:.1%}"

    def listed(key: str) -> str:
        return ", ".join(f"{name} {value:.1%}" for name, value in figures[key].items())

    def interval(key: str, form: str = ".1%") -> str:
        ends = figures.get(f"{key}_interval")
        return f" (95% interval {ends[0]:{form}} to {ends[1]:{form}})" if ends else ""

    groups, auc, kappa, cases = (figures.get(key) for key in ("groups", "auc", "weighted_kappa", "cases"))
    origin = f" of {groups:,} {'slides or patients' if groups > 1 else 'slide or patient'}" if groups else ""
    rows = {
        "Tested": f"{figures['tiles']:,} tiles" + origin,
        "Accuracy": f"{share('accuracy')} with the {figures['fusion']} rule" + interval("accuracy"),
        "By case": cases
        and f"{share('case_accuracy')} of {cases:,} case{'s' * (cases > 1)}{interval('case_accuracy')}",
        "Grades": kappa is not None and f"quadratic weighted kappa {kappa:.3f}{interval('weighted_kappa', '.3f')}",
        "As served": f"{share('strict_accuracy')}, with rejected ({share('rejected')}) and mixed ({share('mixed')}) "
        "tiles as wrong",
        "Over classes": f"balanced accuracy {share('balanced_accuracy')}, F1 {share('f1')}, "
        f"AUC {'n/a' if auc is None else format(auc, '.3f')}",
        "Confident": f"{share('confident')} of tiles, of which {share('confident_accuracy')} are right"
        if figures["confident"]
        else "no tile",
        "Calibration": f"expected calibration error {share('ece')}"
        + (
            f"; the true class was plausible for {share('coverage')} of tiles"
            if figures["coverage"] is not None
            else ""
        ),
        "Rules": listed("rules"),
        "Members": listed("members"),
        "Baselines": listed("baselines"),
        "Colour alone": share("colour_baseline"),
        "Runs": listed("runs"),
        "Lacking": "; ".join(f"{run} has no {', '.join(names)}" for run, names in figures["lacking"].items()),
    }
    return [f"{name:<14}{text}" for name, text in rows.items() if text] + [f"Warning: {c}" for c in figures["caveats"]]
