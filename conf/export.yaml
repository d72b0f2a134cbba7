# The export is scored on the run's data. Type data.root=FOLDER if that has moved.
ckpt_path: best # best, last, a checkpoint or a run folder
run_dir: null # where best and last are looked for; null is the newest run
recall: null # as in defect:0.95, in the place of the model's own; false sets no such threshold
format: null # safetensors, state_dict, torchscript, pt2 or onnx; null is safetensors, or onnx to quantize
quantize: null # int8 or fp16, for a smaller ONNX file
score: auto # score it on the validation split; auto does for a program, as tensors are the checkpoint's own
output: null # a folder; null is exports/FORMAT, or exports/onnx-int8
threads: auto # CPU threads for checking, scoring and timing it
