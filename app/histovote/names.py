"""The fixed vocabulary. It imports nothing heavy, so the CLI can use it in its help."""

from typing import Literal, get_args

FusionRule = Literal["product", "mean", "majority"]
Verdict = Literal["confident", "uncertain", "mixed", "rejected"]
Precision = Literal["float32", "float16", "int8"]
Device = Literal["cpu", "cuda"]
DeviceChoice = Literal["auto", "cpu", "cuda"]

FUSION_RULES: tuple[FusionRule, ...] = get_args(FusionRule)
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
DEVICES: tuple[DeviceChoice, ...] = get_args(DeviceChoice)

DEFAULT_MODEL = "kather-crc"
DEFAULT_ENCODER = "kather-resnet18"
