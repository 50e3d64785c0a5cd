# mesh serve run examples/serve_entities.yaml --app-dir examples
http_options:
  port: 8000
  request_timeout_s: 30

applications:
  - name: entities
    import_path: serve_entities:build
    args:
      model: dslim/bert-base-NER
    deployments:
      - name: Tagger
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 8
