ckpt_path: best # best, last, a checkpoint, a run folder or an export
run_dir: null # where best and last are looked for; null is the newest run
host: 127.0.0.1 # only this machine reaches it; 0.0.0.0 lets every other in, with no password
port: 8000 # the TCP port; 0 takes a free one
top_k: 5 # how many classes `top` has, unless a request says
reject: null # adds the field known; the share of familiar images that may be rejected, say 0.05
recall: null # as in defect:0.95, in the place of the model's own; false sets no such threshold
threads: auto # CPU threads for the model

data:
  batch_size: auto # the most images that are scored at once; auto is 32, or fewer for ONNX on a CPU

trainer:
  accelerator: auto # auto is cuda, else mps, else cpu

limits:
  body_mb: 20 # the most megabytes in one request
  megapixels: 50 # the most in one image
  queue: 128 # the most images that have arrived and are waiting or being scored
  connections: 512 # the most that are open; one more closes the one that has been silent longest
  upload_seconds: 30 # the longest that a request's headers, and then its body, may each take to arrive
