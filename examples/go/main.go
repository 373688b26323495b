// Calls Restride from Go: a device conversion, a layout change, and a pack that is too large for one message.
// docs/deployment.md says how to generate the stubs and run it.
package main

import (
	"context"
	"encoding/binary"
	"flag"
	"fmt"
	"hash/crc32"
	"log"
	"math"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	pb "restride.example/client/restride/v1"
)

func main() {
	address := flag.String("server", "localhost:50051", "the server, as HOST:PORT")
	flag.Parse()
	log.SetFlags(0)

	// These work with every grpc-go 1.x. From 1.63 on, prefer grpc.NewClient.
	connection, err := grpc.Dial(*address, grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()
	client := pb.NewRestrideServiceClient(connection)

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	if token := strings.TrimSpace(os.Getenv("RESTRIDE_TOKEN")); token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+token)
	}
	for _, call := range []func(context.Context, pb.RestrideServiceClient) error{convertDevice, convertLayout, pack} {
		if err := call(ctx, client); err != nil {
			log.Fatal(err)
		}
	}
}

func convertDevice(ctx context.Context, client pb.RestrideServiceClient) error {
	request := &pb.ConvertDeviceRequest{Text: "gpu:1", Source: "paddle", Target: "torch"}
	var trailer metadata.MD
	response, err := client.ConvertDevice(ctx, request, grpc.Trailer(&trailer))
	if err != nil {
		return withReason(err, trailer)
	}
	fmt.Printf("device: paddle's %s is torch's %s\n", request.Text, response.Text)
	return nil
}

func convertLayout(ctx context.Context, client pb.RestrideServiceClient) error {
	source := &pb.Tensor{
		Dtype:  pb.DataType_DATA_TYPE_UINT8,
		Shape:  []int64{1, 2, 1, 3},
		Layout: "NCHW",
		Data:   []byte{0, 1, 2, 3, 4, 5},
	}
	request := &pb.ConvertLayoutRequest{Tensor: source, TargetLayout: "NHWC"}
	var trailer metadata.MD
	response, err := client.ConvertLayout(ctx, request, grpc.Trailer(&trailer))
	if err != nil {
		return withReason(err, trailer)
	}
	fmt.Printf("layout: %s %v %v\n", response.Tensor.Layout, response.Tensor.Shape, response.Tensor.Data)
	return nil
}

func pack(ctx context.Context, client pb.RestrideServiceClient) error {
	options := &pb.PackOptions{Recipe: &pb.Recipe{Preset: "channels-last"}}
	request := &pb.PackRequest{Plan: &pb.PackRequest_Options{Options: options}}
	var inputs [][]byte
	add := func(name string, shape ...int64) {
		data := countingFloats(shape)
		// The header describes the tensor. Its bytes follow in chunks.
		tensor := &pb.Tensor{Dtype: pb.DataType_DATA_TYPE_FLOAT32, Shape: shape, SizeBytes: int64(len(data))}
		request.Tensors = append(request.Tensors, &pb.NamedTensor{Name: name, Tensor: tensor})
		inputs = append(inputs, data)
	}
	add("conv1.weight", 5, 3, 3, 3)
	add("conv1.bias", 5)
	add("conv2.weight", 512, 512, 3, 3)

	manifest, buckets, err := streamPack(ctx, client, request, inputs)
	if err != nil {
		return err
	}
	for _, entry := range manifest.Tensors {
		data := buckets[entry.Bucket][entry.OffsetBytes:][:entry.SizeBytes]
		fmt.Printf("pack: %s %v at %d, crc32 %08x\n", entry.Name, entry.Shape, entry.OffsetBytes, crc32.ChecksumIEEE(data))
	}
	return nil
}

// countingFloats gives 0, 1, 2, ... as little-endian float32.
func countingFloats(shape []int64) []byte {
	count := int64(1)
	for _, size := range shape {
		count *= size
	}
	data := make([]byte, 0, 4*count)
	for value := int64(0); value < count; value++ {
		data = binary.LittleEndian.AppendUint32(data, math.Float32bits(float32(value)))
	}
	return data
}

// withReason adds the stable name that the server gives to each failure.
func withReason(err error, trailer metadata.MD) error {
	if reasons := trailer.Get("restride-reason"); len(reasons) > 0 {
		return fmt.Errorf("%s: %w", reasons[0], err)
	}
	return err
}
