package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	pb "restride.example/client/restride/v1"
)

type exchange = pb.RestrideService_ExchangeClient

// streamPack carries out Pack over Exchange, as docs/rpc.md specifies it. inputs[i] holds the bytes of tensor i.
func streamPack(
	ctx context.Context, client pb.RestrideServiceClient, request *pb.PackRequest, inputs [][]byte,
) (*pb.Manifest, [][]byte, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := client.Exchange(ctx)
	if err != nil {
		return nil, nil, err
	}
	header := &pb.RequestHeader{Request: &pb.RequestHeader_Pack{Pack: request}}
	// Send gives io.EOF once the server has ended the call, and Recv then gives the cause.
	if err := stream.Send(&pb.ExchangeRequest{Frame: &pb.ExchangeRequest_Header{Header: header}}); err != nil && err != io.EOF {
		return nil, nil, err
	}

	// The server's header says that the job is admitted, and how large its outputs are.
	frame, err := nextFrame(stream)
	if err != nil {
		return nil, nil, err
	}
	response := frame.GetHeader().GetPack()
	if response == nil {
		return nil, nil, errors.New("the answer does not begin with the header of Pack")
	}
	var sizes []int64
	for _, bucket := range response.Buckets {
		sizes = append(sizes, bucket.SizeBytes)
	}

	// The server may write before it has read everything, so both directions must run at once.
	go sendBuffers(stream, inputs, int(frame.GetHeader().ChunkBytes))
	buckets, err := receiveBuffers(stream, sizes)
	return response.Manifest, buckets, err
}

// sendBuffers stops at an error, which also ends the stream for the receiver.
func sendBuffers(stream exchange, buffers [][]byte, chunkBytes int) {
	defer stream.CloseSend()
	total := 0
	for index, buffer := range buffers {
		for offset := 0; offset < len(buffer); offset += chunkBytes {
			chunk := &pb.Chunk{Buffer: int64(index), OffsetBytes: int64(offset), Data: buffer[offset:]}
			if len(chunk.Data) > chunkBytes {
				chunk.Data = chunk.Data[:chunkBytes]
			}
			if stream.Send(&pb.ExchangeRequest{Frame: &pb.ExchangeRequest_Chunk{Chunk: chunk}}) != nil {
				return
			}
		}
		total += len(buffer)
	}
	stream.Send(&pb.ExchangeRequest{Frame: &pb.ExchangeRequest_End{End: &pb.End{TotalBytes: int64(total)}}})
}

// receiveBuffers reads up to the end frame. Chunks come in order, and one may run on into the next buffer.
func receiveBuffers(stream exchange, sizes []int64) ([][]byte, error) {
	expected := int64(0)
	for _, size := range sizes {
		expected += size
	}
	data := make([]byte, 0, expected)
	for {
		frame, err := nextFrame(stream)
		if err != nil {
			return nil, err
		}
		data = append(data, frame.GetChunk().GetData()...)
		if end := frame.GetEnd(); end != nil {
			if end.TotalBytes != expected || int64(len(data)) != expected {
				return nil, fmt.Errorf("received %d of %d bytes, and expected %d", len(data), end.TotalBytes, expected)
			}
			break
		}
	}
	// Leaving before the status has come would count at the server as a cancellation.
	stream.Recv()

	buffers := make([][]byte, len(sizes))
	for index, size := range sizes {
		buffers[index], data = data[:size:size], data[size:]
	}
	return buffers, nil
}

// nextFrame skips the whole text of a long failure: the status that follows has its beginning.
func nextFrame(stream exchange) (*pb.ExchangeResponse, error) {
	for {
		frame, err := stream.Recv()
		switch {
		case err == io.EOF:
			return nil, errors.New("the answer stopped before its end frame")
		case err != nil:
			return nil, withReason(err, stream.Trailer())
		case frame.GetFailureMessage() == "":
			return frame, nil
		}
	}
}
