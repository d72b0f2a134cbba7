ema:
  _target_: onward.engine.recipe.ema.WeightEma
  decay: 0.999 # the share of the average that each step keeps
