// Solve solves a dense system of equations that is larger than the devices' budgets,
// by a tiled Cholesky factorisation and by conjugate gradients, and checks the
// residuals. The algorithms, in cholesky.go and cg.go, are the textbook's loops.
// The library picks a device for each task and moves the data.
//
//	go run ./examples/solve -n 2048 -tile 128 -devices 2
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"

	"github.com/residency/residency/examples/support/backend"
)

func main() {
	if err := run(context.Background(), os.Args[1:], os.Stdout); err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "solve:", err)
		os.Exit(1)
	}
}

// A method is one way to solve a problem.
type method struct {
	name  string
	solve func(context.Context, *session, problem) (result, error)
	// sizes returns the bytes of the matrix, and a budget that holds any one task.
	sizes func(problem) (matrix, least int64)
}

type result struct {
	x []float32
	cost
}

var methods = []method{{"cholesky", cholesky, choleskySizes}, {"cg", conjugateGradients, cgSizes}}

type options struct {
	problem
	methods         []method
	backend         string
	devices, repeat int
	budget          backend.Size // zero for the default
}

var errUsage = errors.New("bad arguments")

// The kernels index a tile, or a strip of rows, with an int.
const maxTile, maxN = 1 << 13, 1 << 17

func parse(args []string) (o options, err error) {
	flags := flag.NewFlagSet("solve", flag.ContinueOnError)
	name := flags.String("method", "all", "cholesky|cg|all")
	flags.StringVar(&o.backend, "backend", "auto", backend.Names)
	flags.IntVar(&o.devices, "devices", 2, "how many devices to use")
	flags.IntVar(&o.n, "n", 2048, "equations, a multiple of -tile")
	flags.IntVar(&o.tile, "tile", 128, "rows of a tile or a strip, a multiple of 32")
	flags.IntVar(&o.repeat, "repeat", 1, "how often to solve; the first time includes building the kernels")
	flags.Var(&o.budget, "budget", "memory to use on each device, such as 3GiB (default a third of the matrix)")
	if err := flags.Parse(args); err != nil {
		return o, err
	}
	for _, m := range methods {
		if *name == m.name || *name == "all" {
			o.methods = append(o.methods, m)
		}
	}
	switch {
	case flags.NArg() > 0:
		err = fmt.Errorf("%w: %q is not a flag", errUsage, flags.Arg(0))
	case o.methods == nil:
		err = fmt.Errorf("%w: there is no method %q", errUsage, *name)
	case o.tile <= 0 || o.tile%(block*side) != 0 || o.tile > maxTile:
		err = fmt.Errorf("%w: want -tile a multiple of %d up to %d", errUsage, block*side, maxTile)
	case o.n <= 0 || o.n%o.tile != 0 || o.n > maxN:
		err = fmt.Errorf("%w: want -n a multiple of -tile up to %d", errUsage, maxN)
	case o.devices < 1 || o.repeat < 1:
		err = fmt.Errorf("%w: want -devices and -repeat at least 1", errUsage)
	}
	return o, err
}

func run(ctx context.Context, args []string, out io.Writer) error {
	o, err := parse(args)
	if err != nil {
		return err
	}
	for _, m := range o.methods {
		if err := m.run(ctx, o, out); err != nil {
			return fmt.Errorf("%s: %w", m.name, err)
		}
	}
	return nil
}

func (m method) run(ctx context.Context, o options, out io.Writer) (err error) {
	matrix, least := m.sizes(o.problem)
	if o.budget == 0 {
		o.budget = backend.Size(max(matrix/3, least))
	}
	devices, err := backend.Open(o.backend, o.devices)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, backend.Close(devices)) }()
	s, err := newSession(ctx, devices, int64(o.budget))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.close(ctx)) }()

	if _, err := fmt.Fprintf(out, "%s: n = %d, a matrix of %v, %d devices (%s) with a budget of %v each\n",
		m.name, o.n, backend.Size(matrix), len(devices), devices[0].Info().Backend, o.budget); err != nil {
		return err
	}
	for range o.repeat {
		r, err := m.solve(ctx, s, o.problem)
		if err != nil {
			return err
		}
		residual, err := o.check(r.x)
		if err != nil {
			return err
		}
		if _, err := fmt.Fprintf(out, "  %.3f s, %.2f MiB uploaded, %.2f MiB downloaded, residual %.1e, tasks on each device %v\n",
			r.elapsed.Seconds(), float64(r.uploaded)/(1<<20), float64(r.downloaded)/(1<<20), residual, r.tasks); err != nil {
			return err
		}
	}
	return nil
}
