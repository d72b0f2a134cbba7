"""The help texts."""

from typing import NamedTuple

from onward.commands.config.folders import CONF, group_options


class Verb(NamedTuple):
    purpose: str
    examples: list[str]
    keys: dict[str, str]


CHECKPOINT = {
    "ckpt_path": "last, best, a .ckpt file or a run folder",
    "run_dir": "where to look for last and best; default: the newest run",
}
VERBS = {
    "train": Verb(
        "Train a model, or continue a run.",
        [
            "",
            "data.root=photos",
            "data.root=photos model=resnet50 finetune=full trainer.max_epochs=20",
            "trainer.devices=4 trainer.precision=16-mixed",
            "ckpt_path=last",
            "-m optimizer.lr=1e-3,3e-4",
        ],
        {
            "data.root": "a folder with one subfolder of pictures for each class",
            "run_dir": "the run folder; default: runs/<time>_<name>",
            "ckpt_path": "last, best, a .ckpt file or a run folder to continue from",
            "trainer.*": "any argument of Lightning's Trainer",
            "--cfg job": "print every setting, and do not train",
            "-m": "one run for each combination of comma-separated values",
            "--config-dir": "a folder with configs of your own",
        },
    ),
    "eval": Verb(
        "Score a checkpoint.",
        ["ckpt_path=best", "ckpt_path=runs/mine data.root=new_photos output=scores.json"],
        CHECKPOINT | {"data.root": "other data than the run's own", "output": "a JSON file"},
    ),
    "predict": Verb(
        "Name the class of each picture.",
        ["ckpt_path=best input=photo.jpg", "ckpt_path=best input=photos output=labels.csv"],
        CHECKPOINT
        | {
            "input": "a picture or a folder",
            "output": "a CSV file; default: print the rows",
            "top_k": "how many classes to give for each picture",
        },
    ),
    "export": Verb(
        "Write a self-describing model for inference.",
        ["ckpt_path=best format=onnx output=exports/mine"],
        CHECKPOINT
        | {"format": "safetensors, state_dict, torchscript, pt2 or onnx", "output": "a folder"},
    ),
    "inspect": Verb(
        "Show what a checkpoint holds, and whether it is sound.",
        ["ckpt_path=last", "ckpt_path=runs/mine/checkpoints/best.ckpt tensors=true format=json"],
        CHECKPOINT
        | {
            "tensors": "true lists every tensor",
            "format": "table or json",
            "output": "a JSON file",
        },
    ),
    "doctor": Verb(
        "Check settings, data and model, and name what is wrong.",
        ["data.root=photos", "experiment=tabular output=findings.json"],
        {
            "as for train": "what to check; ckpt_path takes a run's settings and weights",
            "output": "a JSON file for the findings",
            "replay": "a step that the non-finite guard kept, to run again",
        },
    ),
    "drill": Verb(
        "Prove that a configuration resumes exactly, by killing it.",
        ["", "data.root=photos callbacks=ema drill.kills=5"],
        {
            "as for train": "the configuration",
            "drill.steps": "how long the two runs are",
            "drill.kills": "how often one of them is killed",
        },
    ),
    "report": Verb(
        "Write a run's report.html.",
        ["", "run_dir=runs/mine"],
        {"run_dir": "default: the newest run", "pictures": "false leaves out what runs the model"},
    ),
    "runs": Verb(
        "Compare runs in one table, with the settings that differ.",
        ["", "input=runs/sweeps output=runs.csv"],
        {"input": "a folder to look in; default: runs", "output": "a CSV file"},
    ),
    "cache": Verb(
        "Show what is cached on disk, or clear it.",
        ["", "clear=true"],
        {"clear": "true deletes it"},
    ),
}


def text(name: str | None) -> str:
    if name is None:
        verbs = "\n".join(f"  {name:9}{verb.purpose}" for name, verb in VERBS.items())
        return (
            f"usage: onward VERB key=value ...\n\n{verbs}\n\nexamples:\n"
            "  onward train data.root=photos\n  onward train ckpt_path=last\n"
            "  onward predict ckpt_path=best input=photo.jpg\n\n`onward VERB --help` says more."
        )
    verb = VERBS[name]
    sections = {
        "examples": [f"onward {name} {example}".rstrip() for example in verb.examples],
        "keys": [f"{key:14}{meaning}" for key, meaning in verb.keys.items()],
    }
    if name == "train":
        groups = group_options([CONF]).items()
        sections["groups"] = [f"{group + '=':14}{', '.join(options)}" for group, options in groups]
    body = "\n\n".join("\n  ".join([f"{title}:", *lines]) for title, lines in sections.items())
    return f"usage: onward {name} key=value ...\n\n{verb.purpose}\n\n{body}"
