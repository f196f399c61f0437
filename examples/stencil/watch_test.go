package main

import (
	"bufio"
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/examples/support/testdev"
)

func countByCategory(t *testing.T, text []byte) map[string]int {
	var trace struct{ TraceEvents []struct{ Cat string } }
	testdev.OK(t, json.Unmarshal(text, &trace))
	counts := map[string]int{}
	for _, e := range trace.TraceEvents {
		counts[e.Cat]++
	}
	return counts
}

func TestTrace(t *testing.T) {
	eachBackend(t, func(t *testing.T, devs []device.Device) {
		in := noise(128, 64)
		opts := options{in: writeFile(t, encodePNG(t, in)), trace: filepath.Join(t.TempDir(), "trace.json"), steps: 2}
		testdev.OK(t, runOn(t.Context(), devs, opts, io.Discard))
		kernels := 0
		for _, share := range testdev.Must(newPlan(in, devs, 0, opts.steps))(t).tiles(0) {
			kernels += opts.steps * len(share)
		}
		got := countByCategory(t, testdev.Must(os.ReadFile(opts.trace))(t))
		if got["kernel"] != kernels || got["upload"] == 0 || got["download"] == 0 || got["eviction"] == 0 {
			t.Errorf("got %v; want %d kernels, with copies and evictions", got, kernels)
		}
	})
}

func TestPageOutlastsTheRun(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	args := []string{"-backend=sim", "-steps=1", "-http=:0", "-in", writeFile(t, encodePNG(t, noise(16, 16)))}
	r, w := io.Pipe()
	ended := make(chan error, 1)
	go func() { ended <- run(ctx, args, w); _ = w.Close() }()

	var url string
	for lines := bufio.NewScanner(r); lines.Scan() && !strings.Contains(lines.Text(), "interrupt"); {
		if rest, ok := strings.CutPrefix(lines.Text(), "serving"); ok {
			url = strings.TrimSpace(rest)
		}
	}
	if !strings.HasPrefix(url, "http://127.0.0.1:") {
		t.Fatalf("serving at %q", url)
	}
	get := func(query string) []byte {
		reply, err := http.Get(url + query)
		testdev.OK(t, err)
		defer func() { testdev.OK(t, reply.Body.Close()) }()
		return testdev.Must(io.ReadAll(reply.Body))(t)
	}
	if page := string(get("")); !strings.Contains(page, ">picture<") || countByCategory(t, get("?format=trace"))["kernel"] == 0 {
		t.Errorf("no picture or no kernels:\n%s", page)
	}
	interrupt()
	testdev.OK(t, <-ended)
}

func TestListen(t *testing.T) {
	for _, addr := range []string{"0", ":0", "127.0.0.1:0"} {
		l := testdev.Must(listen(addr))(t)
		if !l.Addr().(*net.TCPAddr).IP.IsLoopback() {
			t.Errorf("%q listens on %v", addr, l.Addr())
		}
		args := []string{"-backend=sim", "-in", writeFile(t, encodePNG(t, noise(2, 2))), "-http", l.Addr().String()}
		wantFailure(t, run(t.Context(), args, io.Discard), errListen, 2)
		testdev.OK(t, l.Close())
	}
}
