witness:
  _target_: own.Witness
