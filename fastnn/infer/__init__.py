"""Using a trained or published model: evaluate, predict, generate and export."""

from fastnn.infer.evaluation import evaluate, evaluation
from fastnn.infer.generation import Generator, generate
from fastnn.infer.hugging_face import export_hf, export_peft
from fastnn.infer.onnx.export import export_onnx
from fastnn.infer.prediction import predict
from fastnn.trainer.source import Trained, load

__all__ = [
    "Generator",
    "Trained",
    "evaluate",
    "evaluation",
    "export_hf",
    "export_onnx",
    "export_peft",
    "generate",
    "load",
    "predict",
]
