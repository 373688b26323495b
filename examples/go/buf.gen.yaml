# `buf generate` in this folder writes restride/v1/ from the protos.
version: v2
inputs:
  - directory: ../../protos
    paths: [../../protos/restride/v1]
managed:
  enabled: true
  override:
    - file_option: go_package_prefix
      value: restride.example/client
plugins:
  - local: protoc-gen-go
    out: .
    opt: paths=source_relative
  - local: protoc-gen-go-grpc
    out: .
    opt: paths=source_relative
