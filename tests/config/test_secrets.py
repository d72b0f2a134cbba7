"""A marker is planted in each kind of secret, and every output of every verb is searched for it."""

import json
import random
import shlex
import shutil
import string
from contextlib import closing
from pathlib import Path

import pytest
import torch
import yaml

from onward.engine.checkpoint.archive import write_archive
from tests.config.secretive import MARK
from tests.engine.checkpoint.sftp import Sftp
from tests.network import trackers_offline
from tests.runs import CONF, assert_same_runs, load, sabotage, summary
from tests.sweep import fake_slurm

EXPERIMENT = f"""\
# @package _global_
defaults: [noisy]
model:
  _target_: tests.config.secretive.Model
  header: Bearer ${{oc.env:HUB}}
data:
  _target_: tests.config.secretive.Data
  url: https://me:{MARK}-url@example.invalid/rows
"""
OWN = (CONF, "--config-dir=conf")
KEY = f"+model.api_key={MARK}-typed"
TRAIN = ("train", *OWN, "experiment=secretive", KEY)
RESUME = ("train", *OWN, "run_dir=run", "ckpt_path=last")
ENV = {"HUB": f"{MARK}-env"}
STOP = ENV | sabotage("on_train_batch_end 7 SIGTERM")


@pytest.fixture
def project(onward, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/secretive.yaml").write_text(EXPERIMENT)
    yield tmp_path
    assert leaks(tmp_path, onward.logs) == []


def leaks(*folders):
    paths = [path for folder in folders for path in folder.rglob("*") if "conf" not in path.parts]
    named = [path for path in paths if MARK in path.name]
    return named + [p for p in paths if p.is_file() and MARK.encode() in p.read_bytes()]


@pytest.mark.slow
def test_a_resume_takes_secrets_again_or_says_which_it_lacks(onward, project):
    onward(*TRAIN, "run_dir=whole", env=ENV)
    said = onward(*TRAIN, "run_dir=run", env=STOP, status=143).output
    assert "'+model.api_key=<secret>'" in said
    assert "real value" in onward(*shlex.split(said.splitlines()[-1])[1:], env=ENV, status=2).output
    assert "model.api_key=<secret> holds a secret" in onward(*RESUME, env=ENV, status=2).output
    assert "Set HUB." in onward(*RESUME, KEY, status=2).output
    said = onward(*RESUME, f"{KEY}-renewed", env=ENV).output
    assert "at step 7" in said and "Changed" not in said
    assert_same_runs(project / "whole", project / "run")


@pytest.mark.slow
def test_a_variable_with_another_value_is_a_change(onward, project):
    onward(*TRAIN, "run_dir=run", env=STOP, status=143)
    assert "Changed: model.header" in onward(*RESUME, KEY, env={"HUB": f"{MARK}-other"}).output


@pytest.mark.slow
def test_stored_settings_cannot_have_a_variable_read(onward, project):
    onward(*TRAIN, "run_dir=run", env=STOP, status=143)
    settings = yaml.safe_load((file := project / "run/config.yaml").read_text())
    for label in ("<env:OTHER>", settings["model"]["header"]):  # also one that the configs name
        settings["model"]["label"] = label
        settings["secrets_from"].append("+model.label=${oc.env:OTHER}")
        file.write_text(yaml.safe_dump(settings))
        said = onward(*RESUME, KEY, env=ENV | {"OTHER": "anything"}, status=2).output
        assert "model.label=" in said and "holds a secret" in said


@pytest.mark.slow
def test_paths_numbers_and_choices_from_the_environment_are_stored(onward, project):
    env = ENV | {"PWD": "/scratch/me", "COUNT": "2", "KIND": "32-true", "JOB": f"{MARK}-job"}
    words = ["+model.label=${oc.env:PWD}", "trainer.precision=${oc.env:KIND}"]
    words += ["trainer.max_epochs='${oc.decode:${oc.env:COUNT}}'", "name=${oc.env:JOB}"]
    onward(*TRAIN, *words, env=env)
    (run,) = project.glob("runs/*_JOB")
    settings = load(run)["onward"]["settings"]
    stored = settings["model"]["label"], *map(settings["trainer"].get, ("precision", "max_epochs"))
    assert stored == ("/scratch/me", "32-true", 2)


@pytest.mark.slow
def test_a_variable_that_names_a_folder_does_not_hinder_a_resume(onward, project):
    with (project / "conf/experiment/secretive.yaml").open("a") as file:
        file.write("name: ${oc.env:JOB}\nrun_dir: runs/${name}\n")
    env, label = {"JOB": "baseline", "DIR": "downloads"}, "+model.label=${oc.env:DIR}"
    said = onward(*TRAIN[:-1], label, KEY, env=STOP | env, status=143).output
    (project / "downloads").mkdir()
    again = shlex.split(said.splitlines()[-1].replace("<secret>", f"{MARK}-typed"))[1:]
    assert "run_dir=runs/baseline" in again
    assert "Changed" not in onward(*again, env=ENV | env).output


@pytest.mark.slow
def test_a_token_that_the_shell_put_into_any_setting_is_found(onward, project):
    token = f"{MARK}-from-the-shell"
    onward(*TRAIN, f"+model.label={token}", env=ENV | {"HUB_TOKEN": token})


def test_a_crash_shows_no_secret(onward, project):
    said = onward(*TRAIN, "run_dir=run", env=ENV | {"CRASH": "1"}, status=1).output
    assert "Traceback" in said and "were refused" in summary(project / "run")["error"]


@pytest.mark.slow
def test_a_run_that_was_stored_with_secrets_goes_on_and_loses_them(onward, project):
    onward(*TRAIN, "run_dir=run", env=STOP, status=143)
    run, clear = project / "run", f"{MARK}-typed"
    for file in run.glob("checkpoints/*.ckpt"):
        saved = torch.load(file, weights_only=True)
        for holder in (saved["onward"]["settings"]["model"], saved["hyper_parameters"]):
            holder.update(api_key=clear, header=f"Bearer {ENV['HUB']}")
        saved["onward"]["settings"]["data"]["url"] = f"https://me:{MARK}-url@example.invalid/rows"
        saved["onward"]["settings"].pop("secrets_from", None)  # last.ckpt is a link
        write_archive(saved, file)
    (run / "config.yaml").write_text(yaml.safe_dump(saved["onward"]["settings"]))
    (run / "summary.json").write_text(json.dumps(summary(run) | {"command": list(TRAIN)}))
    (run / "run.log").write_text(f"Logged in with {clear}\n")
    onward("report", *OWN, "run_dir=run", env=ENV)
    assert MARK not in (run / "report.html").read_text()
    onward("export", *OWN, "ckpt_path=run", env=ENV)
    onward("train", *OWN, "ckpt_path=run/checkpoints/step-00000006.ckpt", "run_dir=fork", env=ENV)
    assert leaks(project / "fork", project / "exports") == []
    assert "at step 7" in onward(*RESUME, "checkpoint.mirror=copy", env=ENV).output
    assert_same_runs(project / "fork", run)
    onward(*RESUME, KEY, "trainer.max_epochs=4", env=ENV)  # with the others from its configs


@pytest.mark.slow
def test_no_verb_writes_prints_or_sends_a_secret(onward, project, monkeypatch):
    (project / "server").mkdir()
    with closing(Sftp(project / "server")) as sftp, trackers_offline(monkeypatch, project):
        env = ENV | sftp.known_to(project)
        mirror = f"checkpoint.mirror={sftp.url.replace(':test@', f':{MARK}-sftp@')}/run"
        words = ("logger=[tensorboard,mlflow,wandb]", "trainer.devices=2", "run_dir=run", mirror)
        onward(*TRAIN, *words, env=env | STOP, status=143)
        assert "checkpoint.mirror=" in onward(*RESUME, KEY, env=env, status=2).output
        shutil.move(project / "run", project / "lost")
        assert "at step 7" in onward(*RESUME, KEY, mirror, env=env).output
        assert set(sftp.passwords) == {f"{MARK}-sftp"}
    for words in (
        ("eval", "ckpt_path=run", "output=scores.json"),
        ("predict", "ckpt_path=run", "output=rows.csv"),
        ("export", "ckpt_path=run", "format=torchscript"),
        ("export", "ckpt_path=run", "format=safetensors"),
        ("inspect", "ckpt_path=run", "output=facts.json"),
        ("report", "run_dir=run"),
        ("runs", "input=.", "output=runs.csv"),
        ("doctor", "ckpt_path=run", KEY, "doctor.steps=10", "output=findings.json"),
        ("drill", *TRAIN[3:], "drill.kills=1", "drill.steps=6"),
        ("train", *TRAIN[3:], mirror, "--cfg", "job"),
    ):
        onward(words[0], *OWN, *words[1:], env=ENV)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["basic", "slurm"])
def test_a_sweep_stores_no_secret_and_hands_it_to_its_jobs(onward, project, launcher):
    env = ENV | fake_slurm.install(project / "cluster")
    sweep = (*TRAIN, "-m", "seed=0,1", f"launcher={launcher}", "run_dir=run")
    onward(*sweep, "trainer.max_epochs=1", env=env)
    assert "model.api_key" in onward(*RESUME, "-m", env=env, status=2).output
    onward(*RESUME, "-m", KEY, "trainer.max_epochs=2", env=env)
    assert [summary(project / f"run/{job}")["global_step"] for job in (0, 1)] == [8, 8]


@pytest.mark.slow
def test_onward_load_takes_secrets_from_the_configs(onward, project, monkeypatch):
    from onward import UserError
    from onward import load as load_model

    onward(*TRAIN, "run_dir=run", env=ENV)
    shutil.copy(Path(CONF.partition("=")[2], "experiment/noisy.yaml"), project / "conf/experiment")
    with pytest.raises(UserError, match="Set HUB"):
        load_model(project / "run", config_dir=project / "conf")
    monkeypatch.setenv("HUB", ENV["HUB"])
    hparams = load_model(project / "run", config_dir=project / "conf").hparams
    assert (hparams.header, hparams.api_key) == (f"Bearer {ENV['HUB']}", None)


def test_any_password_is_masked_in_every_form():
    from onward.engine.secrets import masked, masked_word

    rng = random.Random(0)
    for _ in range(300):
        odd = "".join(rng.choices(string.ascii_letters + "0123456789!#$%*+/:=?@^_~.-", k=8))
        password = f"{odd[:4]}x{MARK}{odd[4:]}"
        if odd.partition("/")[0].isdigit():  # which reads as a port and a path
            continue
        for word in (
            f"checkpoint.mirror=sftp://me:{password}@host:22/a",
            f"+data.url=https://host/rows?sig={password}&part=1",
            f"checkpoint.mirror=sftp://me@corp.example:{password}@host/a",
            f"+model.hubToken={password}",
            f"+model.api_key_openai={password}",
            f"+model={{width:3,credentials:{password}}}",
            f"+data.source=Server=db;Pwd={password};Port=1",
        ):
            hidden = masked_word(word)
            assert MARK not in hidden and masked_word(hidden) == hidden, word
        assert masked({"db": {"passwords": [password]}}) == {"db": {"passwords": ["<secret>"]}}


def test_the_words_of_models_are_no_secrets():
    from onward.engine.secrets import masked

    settings = {"pad_token": "[PAD]", "eos_token_id": 50256, "max_tokens": 4096, "pool": "token"}
    settings |= {"image_key": "img", "labels": {"pass": "good"}, "url": "sftp://me@host:22/a@b"}
    settings |= {"n_token": 10000, "blank_token": "blank", "secret_size": 4096, "auth": False}
    settings |= {"base64": "abcd_pw==", "feature_key": "layer4_pool", "word": "hub={auth:false}"}
    assert masked(settings) == settings
