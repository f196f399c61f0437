// Generate continues a prompt, greedily, with a Llama-family model that can be larger than both
// the device's budget and the host's. The weights stay in their files. model.go only says what
// each step reads and writes; the library decides what to fetch, keep and evict.
//
//	go run ./examples/generate -model SmolLM2-135M-Instruct -budget 64MiB -host-budget 64MiB
//	go run ./examples/generate -random tiny
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/examples/support/backend"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt) // so that random weights are removed
	err := run(ctx, os.Args[1:], os.Stdout)
	if stop(); err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "generate:", err)
		os.Exit(1)
	}
}

type options struct {
	dir, random, prompt, backend string
	tokens                       int
	budget, hostBudget           backend.Size // zero for none
	compress                     bool
}

var errUsage = errors.New("bad arguments")

func parse(args []string) (o options, err error) {
	flags := flag.NewFlagSet("generate", flag.ContinueOnError)
	flags.StringVar(&o.dir, "model", "", "a folder with config.json, tokenizer.json and safetensors files")
	flags.StringVar(&o.random, "random", "", "tiny|7b: in place of -model, write seeded weights to a temporary folder")
	flags.StringVar(&o.prompt, "prompt", "The capital of France is", "the text to continue")
	flags.IntVar(&o.tokens, "tokens", 32, "the most tokens to add")
	flags.StringVar(&o.backend, "backend", "auto", "auto|cuda|opencl|sim")
	flags.Var(&o.budget, "budget", "memory to use on the device, such as 6GiB (default all)")
	flags.Var(&o.hostBudget, "host-budget", "memory to use on the host (default no limit)")
	flags.BoolVar(&o.compress, "compress", false, "keep bfloat16 weights in three quarters of their size, with no loss")
	switch err := flags.Parse(args); {
	case err != nil:
		return o, err
	case flags.NArg() > 0:
		return o, fmt.Errorf("%w: %q is not a flag", errUsage, flags.Arg(0))
	case (o.dir == "") == (o.random == ""):
		return o, fmt.Errorf("%w: want either -model or -random", errUsage)
	case o.tokens < 1 || o.prompt == "":
		return o, fmt.Errorf("%w: want a -prompt, and -tokens at least 1", errUsage)
	}
	return o, nil
}

func run(ctx context.Context, args []string, out io.Writer) (err error) {
	o, err := parse(args)
	if err != nil {
		return err
	}
	var text codec = numbers{}
	if o.random != "" {
		if o.dir, err = os.MkdirTemp("", "generate"); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, os.RemoveAll(o.dir)) }()
		err = writeRandom(ctx, o.dir, o.random)
	} else {
		text, err = readTokenizer(o.dir)
	}
	if err != nil {
		return err
	}
	prompt, err := text.encode(o.prompt)
	if err != nil {
		return err
	}
	r, err := generate(ctx, o, prompt, func(token int) error {
		_, err := out.Write(text.decode(token))
		return err
	})
	if err == nil {
		_, err = fmt.Fprintf(out, "\n\n%v", r)
	}
	return err
}

// generate calls emit with each token that follows prompt.
func generate(ctx context.Context, o options, prompt []int, emit func(token int) error) (r report, err error) {
	files, err := openCheckpoint(o.dir)
	if err != nil {
		return r, err
	}
	defer func() { err = errors.Join(err, files.close()) }()
	if err := files.admits(prompt, o.tokens); err != nil {
		return r, err
	}
	dev, err := openDevice(o.backend)
	if err != nil {
		return r, err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()

	var hostOptions []tracker.Option
	if o.hostBudget > 0 {
		hostOptions = append(hostOptions, tracker.HostBudget(int64(o.hostBudget)))
	}
	t := tracker.New(hostOptions...)
	defer func() { err = errors.Join(err, t.Close(context.WithoutCancel(ctx))) }()
	var deviceOptions []tracker.MemoryOption
	if o.budget > 0 {
		deviceOptions = append(deviceOptions, tracker.Budget(int64(o.budget)))
	}
	gpu, err := t.Attach(dev, deviceOptions...)
	if err != nil {
		return r, err
	}
	rt, err := task.New(t, task.Config{})
	if err != nil {
		return r, err
	}
	defer func() { err = errors.Join(err, rt.Close(context.WithoutCancel(ctx))) }()
	start := time.Now()
	m, err := newModel(ctx, t, rt, gpu, files, len(prompt), o)
	if err != nil {
		return r, err
	}

	r = report{device: dev.Info(), library: m.library, weights: m.perToken, loading: time.Since(start), room: gpu.Room(), hostRoom: t.Host().Room()}
	if o.hostBudget == 0 {
		r.uncounted = m.all.coded
	}
	for _, token := range prompt {
		m.feed(ctx, token)
	}
	for i := range o.tokens {
		token, err := m.next(ctx)
		if err != nil {
			return r, err
		}
		r.scratch = gpu.Stats().Held
		r.note(reading{time.Now(), gpu.Stats().Uploaded, t.Disk().Stats().Downloaded, t.Host().Stats().Peak})
		if err := emit(token); err != nil || slices.Contains(files.EOS, token) {
			return r, err
		}
		if i+1 < o.tokens {
			m.feed(ctx, token)
		}
	}
	return r, nil
}

// openDevice prefers CUDA, for cuBLAS, if it can compile the other kernels.
func openDevice(name string) (device.Device, error) {
	if name == "auto" {
		if devs, err := backend.Open("cuda", 1); err == nil && devs[0].Info().Languages&device.CUDA != 0 {
			return devs[0], nil
		} else if err := backend.Close(devs); err != nil {
			return nil, err
		}
	}
	if name == "mixed" {
		return nil, fmt.Errorf("%w: the model runs on one device", errUsage)
	}
	devs, err := backend.Open(name, 1)
	if err != nil {
		return nil, err
	}
	return devs[0], nil
}
