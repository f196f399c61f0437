// Stencil blurs a picture again and again on devices that are too small to hold
// it, and checks the result against plain Go.
//
//	go run ./examples/stencil
//	go run ./examples/stencil -in photo.jpg -out blurred.png -steps 50
//	go run ./examples/stencil -backend mixed -budget 1MiB
//	go run ./examples/stencil -trace trace.json -http :8080
//
// Start reading at stencil.go, which has the calls to the tracker.
//
// The exit status is 1 for a wrong result, 2 for any other error, and 130 after
// an interrupt that cuts the work short.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/residency/residency/device"
	"github.com/residency/residency/examples/support/backend"
	"github.com/residency/residency/inspect"
	"github.com/residency/residency/tracker"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second interrupt ends the process at once
	os.Exit(exitStatus(run(ctx, os.Args[1:], os.Stdout), os.Stderr))
}

func run(ctx context.Context, args []string, w io.Writer) (err error) {
	opts, err := parseFlags(args, w)
	if err != nil {
		return err
	}
	for _, path := range []string{opts.out, opts.trace} {
		if err := checkWritable(path); err != nil {
			return err
		}
	}
	if _, err := encoderFor(opts.out); opts.out != "" && err != nil {
		return err
	}
	devs, err := backend.Open(opts.backend, 2)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, backend.Close(devs)) }()
	return runOn(ctx, devs, opts, w)
}

// runOn makes the tracker, and watches it as the flags ask.
func runOn(ctx context.Context, devs []device.Device, opts options, w io.Writer) (err error) {
	j := job{tracker: tracker.New(), devices: devs}
	// Closing waits for kernels that still run, even after an interrupt.
	defer func() { err = errors.Join(err, j.tracker.Close(context.WithoutCancel(ctx))) }()

	if opts.trace != "" || opts.http != "" {
		if j.timeline, err = inspect.NewTimeline(j.tracker, inspect.TimelineConfig{Stalls: true}); err != nil {
			return err
		}
		defer j.timeline.Stop()
	}
	if opts.http != "" {
		stop, err := serve(opts.http, j.tracker, j.timeline, w)
		if err != nil {
			return err
		}
		defer stop()
	}
	if err := j.run(ctx, opts, w); err != nil {
		return err
	}
	if opts.http != "" {
		printLine(w, "done", "the page stays up until you interrupt")
		<-ctx.Done()
	}
	return nil
}

func (j job) run(ctx context.Context, opts options, w io.Writer) error {
	in, err := loadPicture(opts.in)
	if err != nil {
		return err
	}
	p, err := newPlan(in, j.devices, int64(opts.budget), opts.steps)
	if err != nil {
		return err
	}
	printPlan(w, opts.backend, j.devices, p)

	bar := newProgress(w, p.steps)
	out, err := j.blur(ctx, in, p, bar.update)
	bar.end()
	if opts.trace != "" { // also of a run that failed
		if failed := saveTrace(opts.trace, j.timeline); failed != nil {
			return errors.Join(err, failed)
		}
		printLine(w, "wrote", "%s", opts.trace)
	}
	if err != nil {
		return err
	}
	printStats(w, j.tracker.Memories())

	if err := check(ctx, in, out, p.steps); err != nil {
		return err
	}
	printLine(w, "check", "every byte matches plain Go")
	if opts.out == "" {
		return nil
	}
	if err := savePicture(ctx, opts.out, out); err != nil {
		return err
	}
	printLine(w, "wrote", "%s", opts.out)
	return nil
}

// exitStatus reports err, if it is a failure, and returns the status for it.
func exitStatus(err error, stderr io.Writer) int {
	status := 2
	switch {
	case err == nil, errors.Is(err, flag.ErrHelp):
		return 0
	case errors.Is(err, errMismatch):
		status = 1
	case errors.Is(err, context.Canceled):
		status, err = 130, errors.New("interrupted")
	}
	_, _ = fmt.Fprintln(stderr, "stencil:", err)
	return status
}
