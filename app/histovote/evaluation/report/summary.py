"""A report's main figures: for a card's `metrics`, and for the terminal."""

from collections.abc import Mapping
from typing import Any

from histovote.evaluation.predictions import COLOUR, MODEL
from histovote.evaluation.report.findings import Findings


def summarise(findings: Findings) -> dict[str, Any]:
    model, served = findings.metrics[MODEL], findings.served
    accuracies = {name: metrics.accuracy.value for name, metrics in findings.metrics.items()}

    def of_kind(prefix: str) -> dict[str, float | None]:
        return {name.removeprefix(prefix): value for name, value in accuracies.items() if name.startswith(prefix)}

    return {
        "tiles": findings.tiles,
        "groups": findings.groups,
        "split": findings.split,
        "fusion": findings.fusion,
        "accuracy": model.accuracy.value,
        "accuracy_interval": None if model.accuracy.low is None else [model.accuracy.low, model.accuracy.high],
        "balanced_accuracy": model.balanced_accuracy.value,
        "f1": model.macro["f1"].value,
        "auc": model.macro["auc"].value,
        "ece": model.ece.value,
        "strict_accuracy": served.strict_accuracy.value,
        "coverage": served.coverage.value,
        "confident_accuracy": served.confident_accuracy.value,
        **{verdict: share.value for verdict, share in served.verdicts.items()},
        "rules": of_kind("rule:"),
        "members": of_kind("member:"),
        "baselines": of_kind("baseline:"),
        "colour_baseline": accuracies.get(COLOUR),
        "runs": {run.name: run.accuracy for run in [*findings.runs, *findings.repeats]},
        "lacking": {run.name: run.lacks for run in [*findings.runs, *findings.repeats] if run.lacks},
        "caveats": findings.caveats,
    }


def summary_lines(summary: Mapping[str, Any]) -> list[str]:
    """What `write_report` returned, as lines of text."""

    def share(key: str) -> str:
        return "n/a" if summary[key] is None else f"{summary[key]:.1%}"

    def listed(key: str) -> str:
        return ", ".join(f"{name} {value:.1%}" for name, value in summary[key].items())

    interval, groups, auc = summary["accuracy_interval"], summary["groups"], summary["auc"]
    rows = {
        "Tested": f"{summary['tiles']:,} tiles" + (f" of {groups:,} group{'s' * (groups > 1)}" if groups else ""),
        "Accuracy": f"{share('accuracy')} with the {summary['fusion']} rule"
        + (f" (95% interval {interval[0]:.1%} to {interval[1]:.1%})" if interval else ""),
        "As served": f"{share('strict_accuracy')}, with rejected ({share('rejected')}) and mixed ({share('mixed')}) "
        "tiles as wrong",
        "Over classes": f"balanced accuracy {share('balanced_accuracy')}, F1 {share('f1')}, "
        f"AUC {'n/a' if auc is None else format(auc, '.3f')}",
        "Confident": f"{share('confident')} of tiles, of which {share('confident_accuracy')} are right"
        if summary["confident"]
        else "no tile",
        "Calibration": f"coverage {share('coverage')}, expected calibration error {share('ece')}",
        "Rules": listed("rules"),
        "Members": listed("members"),
        "Baselines": listed("baselines"),
        "Colour alone": share("colour_baseline"),
        "Runs": listed("runs"),
        "Lacking": "; ".join(f"{run} has no {', '.join(names)}" for run, names in summary["lacking"].items()),
    }
    return [f"{name:<14}{text}" for name, text in rows.items() if text] + [f"Warning: {c}" for c in summary["caveats"]]
