# The text of `onward --help`. A task's folder may hold a help.yaml that adds to it.
# `guesses` match a word that is no setting. In their fix, {} is its value and {usual} the usual fix.
train:
  purpose: Train a model, or continue a run.
  examples:
    - ''
    - trainer.devices=4 trainer.precision=16-mixed
    - ckpt_path=last
    - -m optimizer.lr=1e-3,3e-4
  main keys:
    budget: wall time for the whole command, such as 90s, 10m or 2h
    trainer.max_epochs: how long to train
    data.batch_size: samples in one optimizer step, over all devices; with your own loader, in each micro-batch
    optimizer.lr: the peak learning rate; auto searches for one
    trainer.devices: how many GPUs or CPU processes
    trainer.precision: 32-true, 16-mixed or bf16-mixed
    seed: 'of every random draw; default: 0'
    run_dir: 'the run folder; default: runs/<time>_<name>'
    ckpt_path: last, best, a .ckpt file or a run folder to continue from
  guesses: &training
    (?:n_|num_)?epochs?=(.*): Write trainer.max_epochs={}.
    (?:batch|bs|batchsize)=(.*): Write data.batch_size={}.
    (?:lr0|learning_rate)=(.*): Write optimizer.lr={}.
    (?:n_)?workers=(.*): Write data.num_workers={}.
    (?:time|timeout)=(.*): Write budget=10m for the best in that time, or trainer.max_time=10m to pause.
    device=(cpu|cuda|mps): Write trainer.accelerator={}.
    gpus=(.*): Write trainer.devices={}.
    resume(=.*|): Write ckpt_path=last.
  keys:
    trainer.*: any argument of Lightning's Trainer
    --cfg job: print every setting, and do not train
    -m: one run for each combination of comma-separated values
    launcher: with -m, local runs jobs side by side, and slurm on a cluster
    model.weights: a checkpoint, a state dict or an export to start from
    test: false skips the closing test
    data=null: the module's own loaders
    --config-name: 'your primary config; default: train.yaml in --config-dir'
    --config-dir: a folder with configs of your own
    --program: a copy of src/train.py to run in its place
eval:
  purpose: Score a checkpoint or an export.
  examples:
    - ckpt_path=best
    - ckpt_path=runs/mine output=scores.json
  keys:
    ckpt_path: last, best, a .ckpt file, a run folder or an export
    run_dir: 'where to look for last and best; default: the newest run'
    data.root: other data than the run's own
    output: a JSON file
    report: an HTML file with the confusion matrix and the mistakes
    predictions: a CSV file with a row for each sample
  guesses: &opening
    (?:model|weights|checkpoint)=(.*): Write ckpt_path={}.
    ([^=]+): To name the model, write ckpt_path={}. {usual}
review:
  purpose: Find wrong labels, outliers and duplicates in a run's data.
  examples:
    - ''
    - ckpt_path=runs/mine output=review
  keys:
    ckpt_path: last, best, a .ckpt file or a run folder
    run_dir: 'where to look for last and best; default: the newest run'
    data.root: other data than the run's own
    output: 'a folder; default: review'
predict:
  purpose: Name the class of each file, or run your module's predict_step.
  examples:
    - ckpt_path=exports/mine input=FOLDER top_k=3
  keys:
    ckpt_path: last, best, a .ckpt file, a run folder or an export
    run_dir: 'where to look for last and best; default: the newest run'
    input: a file or a folder
    output: 'a CSV file, or .pt or .jsonl for your own task; default: print the rows'
    data.*: for your own task, as in eval
    top_k: how many classes to give for each file
    reject: adds the column known; the share of familiar files that may be rejected
    explain: a folder for heat maps
    sort: a folder for copies, with a subfolder for each label
    threads: CPU threads in each process
  guesses:
    (?:model|weights|checkpoint)=(.*): Write ckpt_path={}.
    (?:source|data|data.root)=(.*): Write input={}.
    ([^=]+): To predict that file or folder, write input={}. {usual}
export:
  purpose: Write a self-describing model for inference.
  examples:
    - ckpt_path=best format=onnx output=exports/mine
    - quantize=int8
  keys:
    ckpt_path: last, best, a .ckpt file or a run folder
    run_dir: 'where to look for last and best; default: the newest run'
    format: safetensors, state_dict, torchscript, pt2 or onnx
    quantize: int8 or fp16, for a smaller ONNX file
    score: false skips scoring it on the validation split
    data.root: the run's data, if that has moved
    output: a folder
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
  keys:
    ckpt_path: last, best, a .ckpt file, a run folder or an export
    run_dir: 'where to look for last and best; default: the newest run'
    host: 'default: 127.0.0.1, which only this machine reaches'
    port: 'default: 8000; 0 takes a free one'
    top_k: how many classes `top` has, unless a request says
    reject: adds the field known, as in predict
    threads: CPU threads for the model
    limits.*: body_mb, megapixels, queue and upload_seconds
  guesses: *opening
inspect:
  purpose: Show what a checkpoint or an export holds, and whether it is sound.
  examples:
    - ckpt_path=last
    - ckpt_path=runs/mine/checkpoints/best.ckpt tensors=true format=json
  keys:
    ckpt_path: last, best, a .ckpt file, a run folder or an export
    run_dir: 'where to look for last and best; default: the newest run'
    tensors: true lists every tensor
    format: table or json
    output: a JSON file
  guesses: *opening
doctor:
  purpose: Check settings, data and model, and name what is wrong.
  examples:
    - ''
    - experiment=tabular output=findings.json
  keys:
    as for train: what to check; ckpt_path takes a run's settings and weights
    output: a JSON file for the findings
    replay: a step that the non-finite guard kept, to run again
  guesses: *training
drill:
  purpose: Prove that a configuration, or any program with an onward.Trainer, resumes exactly.
  examples:
    - ''
    - callbacks=ema drill.kills=5
    - -- python script.py --lr 0.1
    - drill.steps=200 -- torchrun --nproc-per-node 2 script.py
  keys:
    as for train: the configuration
    -- PROGRAM ARGS: a program to drill in its place; every word after -- is the program's
    drill.epochs: 'how many epochs to reach; default: all, if that is quick'
    drill.steps: 'how long the two runs are; default: 2 steps an epoch'
    drill.kills: how often one of them is killed
  guesses:
    <<: *training
    (python[\d.]*|torchrun|srun|[^=]*\.py): 'Put -- before the program: onward drill -- python script.py ARGS'
report:
  purpose: Write a run's report.html.
  examples:
    - ''
    - run_dir=runs/mine
  keys:
    run_dir: 'default: the newest run'
    pictures: false leaves out what runs the model
runs:
  purpose: Compare runs in one table, with the settings that differ.
  examples:
    - ''
    - input=runs/sweeps output=runs.csv
  keys:
    input: 'a folder to look in; default: runs'
    output: a CSV file
cache:
  purpose: Show what is cached on disk, or clear it.
  examples:
    - ''
    - clear=true
  keys:
    clear: true deletes it
