# What `onward serve` gives as /openapi.json, and shows in docs.html. server.py completes it.
openapi: 3.1.0
info: {title: Onward, version: 0.1.0}
paths:
  /predict:
    post:
      description: Send one file as the body, or several as a multipart form. Text fields are ignored.
      parameters:
        - {name: top_k, in: query, description: the length of top, schema: {type: integer, minimum: 1}}
      requestBody:
        required: true
        content:
          multipart/form-data:
            schema:
              type: object
              properties:
                files: {type: array, items: {type: string, format: binary}}
          application/octet-stream:
            schema: {type: string, format: binary}
      responses:
        "200":
          description: >-
            The predictions, in the order of the files. A classifier gives label, confidence and
            top, a multi-label one adds labels, a regression gives value, and reject= adds known.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Answers"}
        "400": {description: "A file cannot be read, or the request has none."}
        "408": {description: The body took longer than limits.upload_seconds.}
        "413": {description: "The request is past limits.body_mb, limits.megapixels or limits.queue."}
        "422": {description: A query parameter is unknown or has a wrong value.}
        "503": {description: The queue is full. Try again.}
  /health:
    get:
      description: The status, the model, its classes, the limits, and the counts queued, scored and batches.
      responses:
        "200": {description: The status is ok.}
        "503": {description: "The status is full, and /predict would refuse a request."}
