// Pipeline runs a producer and a consumer as two processes on one device. The
// producer computes the slices of a shared buffer and reports each through a feed.
// The consumer follows the feed, computes on each slice, and checks the result.
// Both stay under one budget. If the device can share its memory, the buffer lies there
// and no slice crosses the link. Otherwise, or with -segment, it lies on the host, and the
// budget is smaller than it.
//
//	go run ./examples/pipeline
//	go run ./examples/pipeline -crash 5
//
// With -role, each side can be started by hand, in either order.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"

	"github.com/residency/residency/examples/support/backend"
	"github.com/residency/residency/share"
)

func main() {
	if err := run(context.Background(), os.Args[1:], os.Stdout); err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "pipeline:", err)
		os.Exit(1)
	}
}

var errUsage = errors.New("bad arguments")

type settings struct {
	backend, name        string
	slices, width, crash int
	inSegment            bool
}

func run(ctx context.Context, args []string, out io.Writer) error {
	var s settings
	flags := flag.NewFlagSet("pipeline", flag.ContinueOnError)
	role := flags.String("role", "both", "producer|consumer|both")
	flags.StringVar(&s.backend, "backend", "auto", "auto|opencl|cuda|sim")
	flags.StringVar(&s.name, "name", "pipeline", "the prefix of the shared names")
	flags.IntVar(&s.slices, "slices", 16, "slices in the buffer")
	flags.IntVar(&s.width, "width", 1<<18, "elements in a slice")
	flags.IntVar(&s.crash, "crash", -1, "the producer kills itself while it writes this slice")
	flags.BoolVar(&s.inSegment, "segment", false, "keep the buffer on the host, even if the device could share it")
	if err := flags.Parse(args); err != nil {
		return err
	}
	const maxElements = 1 << 28 // the kernels count in 32 bits
	if flags.NArg() > 0 || s.slices <= 0 || s.width <= 0 || s.slices > maxElements/s.width {
		return fmt.Errorf("%w: want only flags, and 1 to %d elements in all", errUsage, maxElements)
	}
	switch *role {
	case "producer":
		return s.play(ctx, out, produce)
	case "consumer":
		return s.play(ctx, out, consume)
	case "both":
		return s.both(ctx, args, out)
	}
	return fmt.Errorf("%w: no role %q", errUsage, *role)
}

// both starts the producer as a child, and is the consumer.
func (s settings) both(ctx context.Context, args []string, out io.Writer) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	s.name = fmt.Sprint(s.name, "-", os.Getpid())
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	return s.play(ctx, out, func(ctx context.Context, p *process) error {
		producer := exec.CommandContext(ctx, self, append(args, "-role", "producer", "-name", s.name)...)
		producer.Stderr = os.Stderr
		if err := producer.Start(); err != nil {
			return err
		}
		ended := make(chan error)
		go func() {
			err := producer.Wait()
			if s.crash >= 0 && !producer.ProcessState.Exited() {
				err = nil // as it was told to
			} else if err != nil {
				cancel() // the feed tells of a death only once it has a publisher
			}
			ended <- err
		}()
		err := consume(ctx, p)
		if err != nil {
			cancel()
		}
		// A producer that dies last leaves its feeds behind.
		return errors.Join(err, <-ended, share.Reclaim())
	})
}

func (s settings) play(ctx context.Context, out io.Writer, role func(context.Context, *process) error) (err error) {
	devices, err := backend.Open(s.backend, 1)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, backend.Close(devices)) }()
	p, err := join(ctx, s, devices[0], out)
	if err != nil {
		return err
	}
	return errors.Join(role(ctx, p), p.close(context.WithoutCancel(ctx)))
}
