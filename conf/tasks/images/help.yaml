# What this task adds to conf/help.yaml.
train:
  examples:
    - data.root=photos
    - data.root=photos budget=10m
    - data.root=photos model=resnet50 finetune=full trainer.max_epochs=20
  keys:
    data.root: a folder with one subfolder of pictures for each class
eval:
  examples: [ckpt_path=runs/mine data.root=new_photos report=field.html predictions=field.csv]
predict:
  examples: [ckpt_path=best input=photo.jpg, ckpt_path=best input=photos output=predictions.csv]
runs:
  always: [model.name, data.image_size, finetune.strategy] # shown even where all runs agree
doctor:
  examples: [data.root=photos]
drill:
  examples: [data.root=photos]
cache:
  folders: # `onward cache` lists and clears these, and no others
    pictures: decoded pictures
    features: outputs of frozen layers
    datasets: torchvision data sets
    built-in: the built-in digits
