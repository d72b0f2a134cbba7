# Choose one with callbacks=ema, or several with callbacks=[ema,early_stopping].
{}
