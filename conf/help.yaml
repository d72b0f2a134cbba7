# The text of `onward --help`, which takes each key's meaning from the comment beside it in its config.
# A task's folder may hold a help.yaml that adds to this one.
# `guesses` match a word that is no setting. In their fix, {} is its value and {usual} the usual fix.
new:
  purpose: Write a project of your own, which uses Onward as a library.
  examples: [my-project, my-project task=tabular]
train:
  purpose: Train a model, or continue a run.
  examples:
    - ''
    - trainer.devices=4 trainer.precision=16-mixed
    - ckpt_path=last
    - -m optimizer.lr=1e-3,3e-4
  main keys: [budget, trainer.max_epochs, data.batch_size, optimizer.lr, trainer.devices, trainer.precision, seed, run_dir, ckpt_path]
  guesses: &training
    (?:n_|num_)?epochs?=(.*): Write trainer.max_epochs={}.
    (?:batch|bs|batchsize)=(.*): Write data.batch_size={}.
    (?:lr0|learning_rate)=(.*): Write optimizer.lr={}.
    (?:n_)?workers=(.*): Write data.num_workers={}.
    (?:time|timeout)=(.*): Write budget=10m for the best in that time, or trainer.max_time=10m to pause.
    device=(cpu|cuda|mps): Write trainer.accelerator={}.
    gpus=(.*): Write trainer.devices={}.
    resume(=.*|): Write ckpt_path=last.
  also:
    trainer.*: any argument of Lightning's Trainer
    --help SECTION: explain only the keys under data, model, trainer or another section
    --cfg job: print every setting, and do not train
    -m: one run for each combination of comma-separated values
    launcher: with -m, local runs jobs side by side, and slurm on a cluster
    data=null: the module's own loaders
    --config-name: 'your primary config; default: train.yaml in --config-dir'
    --config-dir: a folder with configs of your own
    --program: a copy of src/train.py to run in its place
data:
  purpose: Show which images and labels a run would use, or write them as a table.
  also:
    as for train: the data
  guesses: *training
eval:
  purpose: Score a checkpoint or an export.
  examples:
    - ckpt_path=best
    - ckpt_path=runs/mine output=scores.json
    - by=camera report=cameras.html
  guesses: &opening
    (?:model|weights|checkpoint)=(.*): Write ckpt_path={}.
    ([^=]+): To name the model, write ckpt_path={}. {usual}
compare:
  purpose: Score two models on the same unseen images, and show what changed.
  examples:
    - runs/old runs/new
    - runs/old exports/onnx data.root=field output=change.json
review:
  purpose: Find wrong labels, outliers and duplicates in a run's data.
  examples:
    - ''
    - ckpt_path=runs/mine output=review
  also:
    data.root: other data than the run's own
predict:
  purpose: Name the class of each file, or run your module's predict_step.
  examples:
    - ckpt_path=exports/mine input=FOLDER top_k=3
  also:
    data.*: for your own task, as in eval
  guesses:
    (?:model|weights|checkpoint)=(.*): Write ckpt_path={}.
    (?:source|data|data.root)=(.*): Write input={}.
    ([^=]+): To predict that file or folder, write input={}. {usual}
export:
  purpose: Write a self-describing model for inference.
  examples:
    - ckpt_path=best format=onnx output=exports/mine
    - quantize=int8
  also:
    data.root: the run's data, if that has moved
  guesses:
    (int8|fp16)(?:=.*)?: Write quantize={}.
    half(=.*): Write quantize=fp16.
    (onnx|safetensors|torchscript|pt2): Write format={}.
    (?:model|weights|checkpoint)=(.*): Write ckpt_path={}.
    ([^=]+): To name the model, write ckpt_path={}. {usual}
serve:
  purpose: Answer HTTP requests with a run or an export.
  examples:
    - ''
    - ckpt_path=exports/mine port=8080
  guesses: *opening
inspect:
  purpose: Show what a checkpoint or an export holds, and whether it is sound.
  examples:
    - ckpt_path=last
    - ckpt_path=runs/mine/checkpoints/best.ckpt tensors=true format=json
  guesses: *opening
doctor:
  purpose: Check settings, data and model, and name what is wrong.
  examples:
    - ''
    - experiment=tabular output=findings.json
  also:
    as for train: what to check; ckpt_path takes a run's settings and weights
  guesses: *training
drill:
  purpose: Prove that a configuration, or any program with an onward.Trainer, resumes exactly.
  examples:
    - ''
    - callbacks=ema drill.kills=5
    - -- python script.py --lr 0.1
    - drill.steps=200 -- torchrun --nproc-per-node 2 script.py
  also:
    as for train: the configuration
    -- PROGRAM ARGS: a program to drill in its place; every word after -- is the program's
  guesses:
    <<: *training
    (python[\d.]*|torchrun|srun|[^=]*\.py): 'Put -- before the program: onward drill -- python script.py ARGS'
report:
  purpose: Write a run's report.html.
  examples:
    - ''
    - run_dir=runs/mine
runs:
  purpose: Compare runs in one table, with the settings that differ.
  examples:
    - ''
    - input=runs/sweeps output=runs.csv
cache:
  purpose: Show what is cached on disk, or clear it.
  examples:
    - ''
    - clear=true
