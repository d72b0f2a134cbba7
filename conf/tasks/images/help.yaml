# What this task adds to conf/help.yaml.
train:
  examples:
    - data.root=photos
    - data.root=photos budget=10m
    - data.root=photos model=mobilenet teacher=runs/large
    - data.root=photos model=resnet50 finetune=full trainer.max_epochs=20
  main keys: [data.root, data.image_size, model.name, finetune.strategy]
  guesses: &training
    (?:data\.)?(?:imgsz|img_size|imsize|input_size|size|resolution)=(.*): Write data.image_size={}.
    data=(.*): For a folder of images, write data.root={}. {usual}
    (?:data[._]dir|data[._]path|folder|input)=(.*): For a folder of images, write data.root={}.
    (?:model|arch|backbone)=(.*\.(?:ckpt|pth?|safetensors)): To start from that file, write model.weights={}.
    (?:model|arch|backbone)=(.*/.*): Write model.name={}.
    model=(.*): For a model of timm, write model.name=timm/{}. {usual}
    (?:arch|backbone)=(.*): For a model of timm, write model.name=timm/{}.
    (?!(?:resume|python[\d.]*|torchrun|srun|.*\.py)$)([^=]+): For a folder of images, write data.root={}. {usual}
data:
  examples: [data.root=photos, data.root=photos output=data.csv]
  guesses: *training
eval:
  examples: [ckpt_path=runs/mine data.root=new_photos report=field.html predictions=field.csv]
  guesses:
    (?:data|input)=(.*): For a folder of images, write data.root={}.
predict:
  examples: [ckpt_path=best input=photo.jpg, ckpt_path=best input=photos output=predictions.csv]
runs:
  always: [model.name, data.image_size, finetune.strategy] # shown even where all runs agree
doctor:
  examples: [data.root=photos]
  guesses: *training
drill:
  examples: [data.root=photos]
  guesses: *training
cache:
  folders: # `onward cache` lists and clears these, and no others
    pictures: decoded images, and parts of packed or remote data
    listings: what archives hold, and the hashes of files
    features: outputs of frozen layers
    datasets: torchvision data sets
    built-in: the built-in digits
