ckpt_path: best # best, last, a checkpoint, a run folder or an export
run_dir: null # where best and last are looked for; null is the newest run
host: 127.0.0.1 # only this machine reaches it; 0.0.0.0 lets every other in, with no password
port: 8000 # 0 takes a free one
top_k: 5 # how many classes `top` has, unless a request says
reject: null # adds the field known; the share of familiar pictures that may be rejected, say 0.05
threads: auto # CPU threads for the model

data:
  batch_size: 32 # the most that are scored at once

trainer:
  accelerator: auto

limits:
  body_mb: 20 # of one request
  megapixels: 50 # of one picture
  queue: 128 # pictures that are on their way in, waiting or being scored
  upload_seconds: 30 # for a request's body to arrive
