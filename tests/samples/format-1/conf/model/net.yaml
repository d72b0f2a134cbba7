_target_: own.Net
rate: 0.1
note: null
