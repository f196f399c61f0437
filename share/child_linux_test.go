package share_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"go.uber.org/goleak"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/share"
	"github.com/residency/residency/tracker"
)

// The test binary is its own child, in the role that this variable names.
const roleVariable = "SHARE_TEST_ROLE"

// If this variable is set, it names the backend that the children's buffer has its home on.
const homeVariable = "SHARE_TEST_HOME"

var roles = map[string]func(*stage){
	"puppet": puppet, "producer": producer, "consumer": consumer, "adder": adder, "victim": victim, "cramped": cramped,
	"stamper": stamper, "stranger": stranger,
}

func TestMain(m *testing.M) {
	role := os.Getenv(roleVariable)
	if role == "" {
		goleak.VerifyTestMain(m)
		return
	}
	s := &stage{ctx: context.Background(), dir: os.Args[1], in: share.Dir(os.Args[1]), tr: tracker.New(), dev: sim.New(sim.Config{})}
	s.id = must(strconv.Atoi(os.Args[2]))
	lines := make(chan string)
	s.lines = lines
	go func() {
		for in := bufio.NewScanner(os.Stdin); in.Scan(); {
			lines <- in.Text()
		}
		os.Exit(3) // the parent has died
	}()
	roles[role](s)
	check(s.tr.Close(s.ctx))
}

// A stage is what a child has to work with. A child fails by panicking.
type stage struct {
	ctx   context.Context
	id    int
	dir   string
	in    share.Option
	lines <-chan string
	tr    *tracker.Tracker
	dev   *sim.Device
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

// puppet obeys one line at a time. It never releases what it holds.
func puppet(s *stage) {
	var buf *tracker.Buffer[byte]
	var feed *share.Publisher
	mem := s.tr.Host()
	for line := range s.lines {
		var verb string
		var a, b int
		_, _ = fmt.Sscan(line, &verb, &a, &b) // most verbs take fewer
		switch verb {
		case "create":
			buf = must(share.Create[byte](s.ctx, s.tr, "buffer", a, s.in))
		case "open":
			buf = must(share.Open[byte](s.ctx, s.tr, "buffer", s.in))
		case "create-on-device":
			buf = must(share.Create[byte](s.ctx, s.tr, "buffer", a, s.in, share.OnDevice(mem)))
		case "open-on-device":
			buf = must(share.Open[byte](s.ctx, s.tr, "buffer", s.in, share.OnDevice(mem)))
		case "private":
			buf = must(tracker.Register(s.tr, make([]byte, a)))
		case "attach":
			mem = must(s.tr.Attach(s.dev))
		case "join":
			mem = must(share.Attach(s.ctx, s.tr, s.dev, "budget", int64(a), s.in))
		case "fill":
			l := must(mem.Acquire(s.ctx, buf.Write(a, b)))
			copy(bytesOf(s.dev, buf, l), testdev.Pattern(b-a, a))
			l.Release()
		case "hold-read":
			must(mem.Acquire(s.ctx, buf.Read(a, b)))
		case "hold-write":
			clear(bytesOf(s.dev, buf, must(mem.Acquire(s.ctx, buf.ReadWrite(a, b))))[:(b-a)/2])
		case "publish":
			feed = must(share.Publish(s.ctx, "feed", s.in))
		case "finish":
			check(feed.Finish(strconv.Itoa(a), nil))
		case "exit":
			return
		default:
			panic(line)
		}
		fmt.Println("done")
	}
}

// A child is another process, as its parent sees it.
type child struct {
	*world
	cmd    *exec.Cmd
	stdin  io.Writer
	stdout *bufio.Reader
	stderr strings.Builder
}

func (w *world) command(role string, id int) *child {
	c := &child{world: w, cmd: exec.CommandContext(w.ctx, testdev.Must(os.Executable())(w.T), w.dir, strconv.Itoa(id))}
	c.cmd.Env = append(os.Environ(), roleVariable+"="+role, "GORACE=atexit_sleep_ms=0 halt_on_error=1")
	c.cmd.Stderr = &c.stderr
	c.stdin = testdev.Must(c.cmd.StdinPipe())(w.T)
	c.stdout = bufio.NewReader(testdev.Must(c.cmd.StdoutPipe())(w.T))
	w.Cleanup(func() {
		if c.cmd.Process != nil && c.cmd.ProcessState == nil {
			c.kill()
		}
	})
	return c
}

func (w *world) start(role string) *child { return w.startAs(role, 0) }

func (w *world) startAs(role string, id int) *child {
	c := w.command(role, id)
	w.ok(c.cmd.Start())
	return c
}

func (c *child) send(line string) { testdev.Must(fmt.Fprintln(c.stdin, line))(c.T) }

// await waits for the child's next line.
func (c *child) await() {
	c.Helper()
	if _, err := c.stdout.ReadString('\n'); err != nil {
		c.Fatalf("the child ended with %v:\n%s", c.cmd.Wait(), &c.stderr)
	}
}

func (c *child) do(lines ...string) {
	c.Helper()
	for _, line := range lines {
		c.send(line)
		c.await()
	}
}

func (c *child) succeeds() {
	c.Helper()
	if err := c.cmd.Wait(); err != nil {
		c.Fatalf("the child ended with %v:\n%s", err, &c.stderr)
	}
}

func (c *child) kill() {
	c.Helper()
	c.ok(c.cmd.Process.Kill())
	if err := c.cmd.Wait(); c.cmd.ProcessState.Exited() || c.stderr.Len() > 0 {
		c.Fatalf("the child had ended with %v:\n%s", err, &c.stderr)
	}
}

// stop returns once all of the child's threads have stopped.
func (c *child) stop() {
	c.ok(c.cmd.Process.Signal(syscall.SIGSTOP))
	testdev.Must(syscall.Wait4(c.cmd.Process.Pid, nil, syscall.WUNTRACED, nil))(c.T)
}

func (c *child) resume() { c.ok(c.cmd.Process.Signal(syscall.SIGCONT)) }
