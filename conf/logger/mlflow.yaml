mlflow:
  _target_: onward.engine.loggers.mlflow.Mlflow
  tracking_uri: null # null is $MLFLOW_TRACKING_URI, else sqlite:///runs/mlflow.db
  experiment_name: onward # the experiment that holds the run
