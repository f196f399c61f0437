package compress_test

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/residency/residency/compress"
	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

func Example() {
	ctx, t := context.Background(), tracker.New()
	must(t.Attach(sim.New(sim.Config{})))
	rt := must(task.New(t, task.Config{}))
	coder, decoder := compress.NewCoder(t), compress.NewDecoder(t)

	const one = 0x3f80
	w := must(coder.Slice(ctx, slices.Repeat([]uint16{one}, 1<<20), compress.Spec{Rows: 1024, Cols: 1024}))
	fmt.Printf("%.1f%% of its size\n", 100*float64(w.Size())/(2<<20))

	show := task.NewProgram(device.Source{Go: map[string]device.Func{"show": func(c *device.Call) error {
		rows := device.Slice[uint16](c, 0)
		fmt.Printf("%d elements, from %#x\n", len(rows), rows[0])
		return nil
	}}}).Kernel("show")
	must(decoder.Submit(ctx, rt, task.Task{Kernel: show, Global: [3]int{1}, Args: []task.Arg{{}}}, w.Rows(10, 12)))

	fmt.Println(errors.Join(coder.Close(ctx), decoder.Close(ctx), rt.Close(ctx), t.Close(ctx)))
	// Output:
	// 75.4% of its size
	// 2048 elements, from 0x3f80
	// <nil>
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
