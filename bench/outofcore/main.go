// Outofcore measures real kernels on data that is larger than the budget, and checks
// their results. Through CUDA the kernels are cuBLAS's; elsewhere they are our own.
//
//	CGO_ENABLED=0 go build ./bench/outofcore && ./outofcore -backend cuda
//
// Each row gives the median time of its runs beside a floor that is measured in the same
// process: the larger of the time with everything resident, and the time of the least
// bytes at the driver's own rate for pinned copies of that shape. At full scale it takes
// 13 GiB of the host for each kind of row, and as much of the device to find the floor.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"time"
)

func main() {
	// cuBLASXt has no other way to use TF32, as the other rows do.
	err := os.Setenv("NVIDIA_TF32_OVERRIDE", "1")
	if err == nil {
		err = run(context.Background(), os.Args[1:], allRows(), os.Stdout, os.Stderr)
	}
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "outofcore:", err)
		os.Exit(1)
	}
}

// A row is one piece of work, done in one way.
type row struct {
	name string
	run  func(*rig) result
}

func allRows() []row { return slices.Concat(gemmRows(), layerRows(), streamRows(), tinyRows()) }

type options struct {
	backend, profile   string
	scale, runs, ahead int
	deadline           time.Duration
}

var (
	errUsage    = errors.New("bad arguments")
	errDeadline = errors.New("the row ran past its deadline")
	errHung     = errors.New("and did not stop")
)

// parse returns the options, and the rows to run.
func parse(args []string, rows []row, out, log io.Writer) (o options, chosen []row, err error) {
	flags := flag.NewFlagSet("outofcore", flag.ContinueOnError)
	flags.SetOutput(log)
	flags.StringVar(&o.backend, "backend", "cuda", "cuda, opencl, or sim with a link and kernels that take time")
	flags.IntVar(&o.scale, "scale", 1, "divide the sides of matrices by this power of two, and so all bytes by its square")
	flags.IntVar(&o.runs, "runs", 3, "runs for each median, after a warm-up")
	flags.IntVar(&o.ahead, "ahead", 4, "matrices that layers/prefetch fetches ahead")
	flags.DurationVar(&o.deadline, "deadline", 45*time.Second, "for each row; a late one prints all stacks, and the next starts")
	flags.StringVar(&o.profile, "profile", "", "run each row again, and write a CPU profile and a timeline into this folder")
	only := flags.String("only", "", "run the rows that match this expression, such as gemm4096/tasks|tiny")
	list := flags.Bool("list", false, "name the rows, and run none")
	if err := flags.Parse(args); err != nil {
		return o, nil, err
	}
	filter, err := regexp.Compile(*only)
	if err != nil {
		return o, nil, fmt.Errorf("%w: -only: %w", errUsage, err)
	}
	chosen = slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return !filter.MatchString(r.name) })
	switch {
	case flags.NArg() > 0 || o.runs < 1 || o.runs > 100 || o.ahead < 0 || o.deadline <= 0:
		return o, nil, fmt.Errorf("%w: want only flags, 1 to 100 -runs, no negative -ahead and a positive -deadline", errUsage)
	case o.scale < 1 || o.scale > 128 || o.scale&(o.scale-1) != 0:
		return o, nil, fmt.Errorf("%w: -scale is a power of two up to 128", errUsage)
	case len(chosen) == 0:
		return o, nil, fmt.Errorf("%w: no row matches %q; see -list", errUsage, *only)
	case *list:
		for _, r := range chosen {
			_, err = fmt.Fprintln(out, r.name)
		}
		return o, nil, err
	}
	return o, chosen, nil
}

// run goes on after a row that fails, and returns the errors of all.
func run(ctx context.Context, args []string, rows []row, out, log io.Writer) error {
	o, rows, err := parse(args, rows, out, log)
	if len(rows) == 0 {
		return err
	}
	b, err := newBench(o)
	if err != nil {
		return err
	}
	info := b.dev.Info()
	_, err = fmt.Fprintf(out, "%s through %s, %d cores, scale 1/%d, median of %d\n", info.Name, info.Backend, runtime.NumCPU(), o.scale, o.runs)
	errs := []error{err}
	for _, row := range rows {
		text, err := b.runRow(ctx, row, log)
		if err != nil {
			text, errs = "FAILED: "+err.Error(), append(errs, fmt.Errorf("%s: %w", row.name, err))
		}
		_, printErr := fmt.Fprintf(out, "%-24s %s\n", row.name, text)
		errs = append(errs, printErr)
		if errors.Is(err, errHung) { // the row keeps the device and the data
			if b, err = newBench(o); err != nil {
				return errors.Join(append(errs, err)...)
			}
		}
	}
	return errors.Join(append(errs, b.dev.Close())...)
}

// grace is how long a row has to stop once its context has ended.
const grace = 5 * time.Second

// runRow returns the row's report, or gives the row up.
func (b *bench) runRow(ctx context.Context, row row, log io.Writer) (string, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer pprof.StopCPUProfile() // if the row could not
	var r result
	done := make(chan error, 1)
	go func() { done <- catch(func() { r = row.run(&rig{b, ctx, row.name}) }) }()
	select {
	case err := <-done:
		return r.String(), err
	case <-time.After(b.deadline):
	}
	err := errors.Join(errDeadline, pprof.Lookup("goroutine").WriteTo(log, 1))
	cancel()
	select {
	case stopped := <-done:
		return "", errors.Join(err, stopped)
	case <-time.After(grace):
		return "", fmt.Errorf("%w, %w", err, errHung)
	}
}

// A failure is the panic with which must ends a row. It keeps checks for errors out of
// the loops that are measured, so that those read as a user's would.
type failure struct{ error }

func must(err error) {
	if err != nil {
		panic(failure{err})
	}
}

func get[T any](v T, err error) T {
	must(err)
	return v
}

// catch returns the error with which f failed.
func catch(f func()) (err error) {
	defer func() {
		r := recover()
		if failed, ok := r.(failure); ok {
			err = failed.error
		} else if r != nil {
			panic(r)
		}
	}()
	f()
	return nil
}
