ema:
  _target_: onward.engine.recipe.ema.WeightEma
  decay: 0.999
