// Processes measures buffers on a device that real processes share, beside buffers in the segment
// and beside one process.
//
//	go run ./bench/processes -backend cuda -mib 4096
//
// peer.py in this folder measures the handoff of a frame in PyTorch.
package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"slices"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/examples/support/backend"
	"github.com/residency/residency/share"
	"github.com/residency/residency/tracker"
)

const mib = 1 << 20

var (
	backendName = flag.String("backend", "auto", "auto|opencl|cuda|sim")
	weightsMiB  = flag.Int("mib", 256, "the size of the weights that four processes read")
	frameMiB    = flag.Int("frame", 64, "the size of a frame, in MiB")
	frames      = flag.Int("frames", 100, "frames for each median")
	parent      = flag.Int("parent", 0, "makes this a helper of the process with that id")
)

// A process is what the parent and each helper have.
type process struct {
	ctx     context.Context
	prefix  string // of the shared names
	tracker *tracker.Tracker
	dev     device.Device
	gpu     *tracker.Memory
	program device.Program
	flag    *tracker.Buffer[uint32]
}

func main() {
	flag.Parse()
	log.SetFlags(0)
	p := &process{ctx: context.Background(), tracker: tracker.New(), dev: get(backend.Open(*backendName, 1))[0]}
	p.prefix = fmt.Sprint("processes-", cmp.Or(*parent, os.Getpid()), ".")
	p.gpu = get(share.Attach(p.ctx, p.tracker, p.dev, p.prefix+"budget", int64(*weightsMiB*5/4+4**frameMiB)*mib))
	p.program, p.flag = get(p.dev.Build(kernels)), get(tracker.Allocate[uint32](p.tracker, 1))
	warm := get(tracker.Allocate[uint32](p.tracker, 1024)) // the first launch takes some of the card
	p.launch("produce", warm.Write(0, 1024), 1024)
	p.check(warm)
	if *parent != 0 {
		p.obey()
	} else {
		fmt.Printf("%s through %s\n", p.dev.Info().Name, p.dev.Info().Backend)
		helpers := []*helper{start(), start(), start()}
		p.weights(helpers)
		p.handoffs(helpers[0])
		for _, h := range helpers {
			must(errors.Join(h.in.Close(), h.cmd.Wait()))
		}
	}
	must(errors.Join(p.tracker.Close(p.ctx), p.dev.Close()))
}

// obey answers each line of the parent with a number.
func (p *process) obey() {
	var buf *tracker.Buffer[uint32]
	for in := bufio.NewScanner(os.Stdin); in.Scan(); {
		var answer int64
		switch began := time.Now(); in.Text() {
		case "weights", "frame":
			buf = get(share.Open[uint32](p.ctx, p.tracker, p.prefix+in.Text(), share.OnDevice(p.gpu)))
			answer = int64(time.Since(began))
		case "segment":
			buf = get(share.Open[uint32](p.ctx, p.tracker, p.prefix+in.Text()))
		case "close":
			must(buf.Unregister(p.ctx))
		case "check":
			p.check(buf)
		case "produce":
			p.launch("produce", buf.Write(0, buf.Len()), buf.Len())
			answer = began.UnixNano()
		case "private":
			buf = get(tracker.Allocate[uint32](p.tracker, *frameMiB*mib/4))
		case "finish":
			must(p.launch("produce", buf.Write(0, buf.Len()), buf.Len()).Wait(p.ctx))
			answer = began.UnixNano()
		case "link":
			answer = p.linkBytes()
		}
		fmt.Println(answer)
	}
}

func (p *process) linkBytes() int64 { return p.gpu.Stats().Uploaded + p.gpu.Stats().Downloaded }

// A helper is another process, as the parent sees it.
type helper struct {
	cmd *exec.Cmd
	in  io.WriteCloser
	out *bufio.Reader
}

func start() *helper {
	cmd := exec.Command(get(os.Executable()), append(os.Args[1:], "-parent", fmt.Sprint(os.Getpid()))...)
	cmd.Stderr = os.Stderr
	h := &helper{cmd, get(cmd.StdinPipe()), bufio.NewReader(get(cmd.StdoutPipe()))}
	must(cmd.Start())
	return h
}

func (h *helper) ask(line string) (answer int64) {
	get(fmt.Fprintln(h.in, line))
	get(fmt.Fscanln(h.out, &answer))
	return answer
}

func median(times []time.Duration) time.Duration {
	slices.Sort(times)
	return times[len(times)/2].Round(time.Microsecond)
}

func must(err error) {
	if err != nil {
		log.Fatal("processes: ", err)
	}
}

func get[T any](v T, err error) T {
	must(err)
	return v
}
