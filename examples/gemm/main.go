// Gemm multiplies matrices that are larger than a device's budget. It submits one
// task for each product of two tiles, in row-major order, and leaves uploads,
// eviction and write-backs to the library. The products are cuBLAS's or CLBlast's
// where one of those is installed, and otherwise a kernel of our own.
//
//	go run ./examples/gemm -n 1024 -tile 128 -compare
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/examples/support/backend"
	"github.com/residency/residency/examples/support/blas"
)

func main() {
	if err := run(context.Background(), os.Args[1:], os.Stdout); err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "gemm:", err)
		os.Exit(1)
	}
}

var errUsage = errors.New("bad arguments")

const (
	block, maxTile = blas.TileMultiple, blas.MaxTile
	maxN           = 1 << 17 // up to which sums stay exact
)

func run(ctx context.Context, args []string, out io.Writer) (err error) {
	flags := flag.NewFlagSet("gemm", flag.ContinueOnError)
	name := flags.String("backend", "auto", "auto|opencl|cuda|sim")
	n := flags.Int("n", 1024, "rows and columns of each matrix, a multiple of -tile")
	tile := flags.Int("tile", 128, "rows and columns of a tile, a multiple of 64")
	compare := flags.Bool("compare", false, "also run with everything resident, and print the ratio")
	pin := flags.Bool("pin", false, "pin the matrices first, where that takes no device memory")
	kernel := flags.String("kernel", "auto", "auto|library|own: auto is cuBLAS or CLBlast if it is installed")
	tf32 := flags.Bool("tf32", true, "let cuBLAS use tensor cores, which round the inputs to TF32")
	var budget backend.Size
	flags.Var(&budget, "budget", "device memory to use, such as 3GiB (default a quarter of the data)")
	if err := flags.Parse(args); err != nil {
		return err
	}
	if flags.NArg() > 0 || *tile <= 0 || *tile%block != 0 || *tile > maxTile || *n <= 0 || *n%*tile != 0 || *n > maxN {
		return fmt.Errorf("%w: want only flags, with -tile a multiple of %d up to %d, and -n a multiple of that up to %d",
			errUsage, block, maxTile, maxN)
	}
	if !slices.Contains([]string{"auto", "library", "own"}, *kernel) {
		return fmt.Errorf("%w: want -kernel auto, library or own", errUsage)
	}
	data := 3 * 4 * int64(*n) * int64(*n)
	if budget == 0 {
		budget = backend.Size(max(data/4, 3*4*int64(*tile)*int64(*tile)))
	}
	devices, err := open(*name, *kernel)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, backend.Close(devices)) }()
	dev, info := devices[0], devices[0].Info()
	p := newProblem(*n, *tile)
	var kernelName string
	if p.kernel, kernelName, err = chooseKernel(*kernel, *tf32, info); err != nil {
		return err
	}

	report := fmt.Sprintf("device       %s (%s)\nkernel       %s\nproblem      n = %d in tiles of %d, %v of data, budget %v\n",
		info.Name, info.Backend, kernelName, *n, *tile, backend.Size(data), budget)
	measure := func(label string, how plan) (gflops float64, err error) {
		p.spoil()
		r, err := p.multiply(ctx, dev, how)
		if err != nil {
			return 0, err
		}
		checked, err := p.verify()
		if err != nil {
			return 0, err
		}
		gflops = 2 * float64(*n) * float64(*n) * float64(*n) / float64(r.elapsed.Nanoseconds())
		report += fmt.Sprintf("%-12s %.1f GFLOP/s in %.3f s, %v uploaded, %v downloaded, %d elements verified\n",
			label, gflops, r.elapsed.Seconds(), backend.Size(r.uploaded), backend.Size(r.downloaded), checked)
		return gflops, nil
	}
	speed, err := measure("out of core", plan{budget: int64(budget), pin: *pin && info.Pinning == device.PinHost})
	if err == nil && *compare {
		var best float64
		if best, err = measure("resident", plan{budget: min(2*data, info.Capacity-info.Overhead), resident: true}); err == nil {
			report += fmt.Sprintf("ratio        %.2f\n", speed/best)
		}
	}
	_, writeErr := io.WriteString(out, report)
	return errors.Join(err, writeErr)
}
