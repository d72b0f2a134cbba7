_target_: own.NetWithLoaders
