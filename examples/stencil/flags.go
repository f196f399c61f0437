package main

import (
	"errors"
	"flag"
	"fmt"
	"io"

	"github.com/residency/residency/examples/support/backend"
)

var errUsage = errors.New("bad usage")

type options struct {
	in, out     string
	trace, http string
	backend     string
	budget      backend.Size
	steps       int
}

// parseFlags writes to help only for -h, and then returns flag.ErrHelp.
func parseFlags(args []string, help io.Writer) (options, error) {
	var o options
	fs := flag.NewFlagSet("stencil", flag.ContinueOnError)
	fs.StringVar(&o.in, "in", "", "PNG or JPEG `file` to blur, at 8 bits a channel (default a generated picture)")
	fs.StringVar(&o.out, "out", "", "`file` to write: .png, or .jpg or .jpeg with white behind any transparency (default none)")
	fs.StringVar(&o.backend, "backend", "auto", "`name` of the backend: "+backend.Names)
	fs.Var(&o.budget, "budget", "memory `size` for each device, such as 64MiB (default 40% of the data, shared among them)")
	fs.IntVar(&o.steps, "steps", 8, "how many times to blur")
	fs.StringVar(&o.trace, "trace", "", "`file` to write a timeline to, for Perfetto (default none)")
	fs.StringVar(&o.http, "http", "", "`address` such as :8080 to serve the debug page on until interrupted; loopback unless it names a host")

	fs.SetOutput(io.Discard) // or an error would come with the whole usage
	err := fs.Parse(args)
	switch {
	case err == nil && fs.NArg() > 0:
		err = fmt.Errorf("unexpected argument %q; name a picture with -in", fs.Arg(0))
	case err == nil && o.steps < 0:
		err = fmt.Errorf("-steps is %d, and cannot be negative", o.steps)
	case errors.Is(err, flag.ErrHelp):
		fs.SetOutput(help)
		fs.Usage()
		return o, err
	}
	if err != nil {
		return o, fmt.Errorf("%w: %w (see -h)", errUsage, err)
	}
	return o, nil
}
