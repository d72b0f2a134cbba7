input: null # the folder to look in; null is runs/
output: null # a CSV file with every setting and score
