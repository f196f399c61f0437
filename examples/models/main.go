// Models serves 50 models from a device with room for 10, to concurrent clients
// whose requests have deadlines, and checks every answer against plain Go.
//
//	go run ./examples/models
//	go run ./examples/models -resident 3 -clients 64 -deadline 20ms
//
// Start reading at service.go, which has the calls to the library.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"time"

	"github.com/residency/residency/examples/support/backend"
)

var errUsage = errors.New("bad usage")

type options struct {
	backend                 string
	models, resident, width int
	load
}

func main() {
	var o options
	flag.StringVar(&o.backend, "backend", "auto", "`name` of the backend: "+backend.Names)
	flag.IntVar(&o.models, "models", 50, "how many models there are")
	flag.IntVar(&o.resident, "resident", 10, "how many fit the budget")
	flag.IntVar(&o.width, "width", 512, "inputs of a model, which has the square of that in weights")
	flag.IntVar(&o.clients, "clients", 16, "concurrent clients")
	flag.IntVar(&o.requests, "requests", 2000, "requests of all clients together")
	flag.DurationVar(&o.deadline, "deadline", 250*time.Millisecond, "time allowed for a request")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	context.AfterFunc(ctx, stop) // a second interrupt ends the process at once
	err := fmt.Errorf("%w: unexpected argument %q", errUsage, flag.Arg(0))
	if flag.NArg() == 0 {
		err = run(ctx, o, os.Stdout)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "models:", err)
		os.Exit(1)
	}
}

func (o options) check() error {
	const maxWeights = 1 << 32 // of all models; they are kept on the host
	switch {
	case min(o.models, o.resident, o.width, o.clients, o.requests) < 1 || o.deadline <= 0:
		return fmt.Errorf("%w: every number must be positive", errUsage)
	case o.resident > o.models:
		return fmt.Errorf("%w: -resident is more than -models", errUsage)
	case o.width > 1<<15 || max(o.models, o.clients) > 1<<16 || int64(o.models)*int64(o.width*o.width) > maxWeights:
		return fmt.Errorf("%w: too many weights or clients", errUsage)
	}
	return nil
}

func (o options) modelSize() int64 { return 4 * int64(o.width) * int64(o.width) }

// budget leaves room beside the weights for the inputs and outputs in flight.
func (o options) budget() int64 { return int64(o.resident)*o.modelSize() + max(o.modelSize()/2, 4096) }

func run(ctx context.Context, o options, w io.Writer) (err error) {
	if err := o.check(); err != nil {
		return err
	}
	devs, err := backend.Open(o.backend, 1)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, backend.Close(devs)) }()
	models := newModels(o.models, o.width)
	s, err := newService(devs[0], o.budget(), o.width, models)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.close()) }()

	// The first request builds the kernel, which can take longer than a deadline.
	if _, err := s.infer(ctx, 0, make([]float32, o.width)); err != nil {
		return err
	}
	times, err := o.send(ctx, s, models)
	if err != nil {
		return err
	}
	report(w, o, s, times)
	return nil
}

func report(w io.Writer, o options, s *service, times []time.Duration) {
	line := func(label, format string, args ...any) {
		_, _ = fmt.Fprintf(w, "%-9s %s\n", label, fmt.Sprintf(format, args...))
	}
	var hits, misses int64
	for label, l := range s.memory.LabelStats() {
		if strings.HasPrefix(label, "model") { // and not an input or output
			hits, misses = hits+l.Hits, misses+l.Misses
		}
	}
	stats := s.memory.Stats()
	line("device", "%v", s.memory)
	line("models", "%d of %v, in a budget of %v", o.models, backend.Size(o.modelSize()), backend.Size(stats.Budget))
	line("requests", "%d answered correctly, %d past their deadline", len(times), o.requests-len(times))
	if n := len(times); n > 0 {
		line("latency", "median %v, 99%% within %v", times[n/2].Round(time.Microsecond), times[n*99/100].Round(time.Microsecond))
	}
	line("weights", "%d hits, %d misses", hits, misses)
	line("memory", "%v uploaded, %d evictions, peak %v", backend.Size(stats.Uploaded), stats.Evictions, backend.Size(stats.Peak))
}
