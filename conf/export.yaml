ckpt_path: best # best, last, a checkpoint or a run folder
run_dir: null # where best and last are looked for; null is the newest run
format: safetensors # or state_dict, torchscript, pt2, onnx
output: null # a folder; null is exports/FORMAT
