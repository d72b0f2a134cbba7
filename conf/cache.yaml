clear: false # true removes everything that is listed; it is made again when needed
