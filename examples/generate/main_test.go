package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/residency/residency/examples/support/backend"
	"github.com/residency/residency/examples/support/backend/backendtest"
	"github.com/residency/residency/examples/support/testdev"
	"github.com/residency/residency/tracker"
)

var backends = []string{"sim", "opencl"}

func TestRandomTinyEqualsPlainGo(t *testing.T) {
	dir := t.TempDir()
	testdev.OK(t, writeRandom(t.Context(), dir, "tiny"))
	want := strings.Trim(fmt.Sprint(loadReference(t, dir).generate([]int{'H', 'i'}, 12)), "[]")
	for _, name := range backends {
		t.Run(name, func(t *testing.T) {
			var out strings.Builder
			args := "-random tiny -prompt Hi -tokens 12 -budget 400KiB -host-budget 400KiB -backend " + name
			backendtest.OK(t, name, run(t.Context(), strings.Fields(args), &out))
			if got := out.String(); !strings.HasPrefix(got, want+" \n") || !strings.Contains(got, "tokens a second") {
				t.Errorf("got:\n%s\nwant %s", got, want)
			}
		})
	}
}

func tokensOf(t *testing.T, o options, prompt []int) (all []int, r report) {
	t.Helper()
	r, err := generate(t.Context(), o, prompt, func(token int) error { all = append(all, token); return nil })
	backendtest.OK(t, o.backend, err)
	return all, r
}

func TestEveryLayoutEqualsPlainGo(t *testing.T) {
	for typ, name := range typeNames {
		c := small
		c.Tied = typ == 1
		dir, prompt := writeModel(t, c, dtype(typ), 1+typ), []int{5, 199, 0}
		want := loadReference(t, dir).generate(prompt, 10)
		for _, on := range backends {
			t.Run(name+"/"+on, func(t *testing.T) {
				if got, _ := tokensOf(t, options{dir: dir, backend: on, tokens: 10, budget: 64 << 10}, prompt); !slices.Equal(got, want) {
					t.Errorf("got %v, want %v", got, want)
				}
			})
		}
	}
}

func TestCompressionChangesNoTokenAndUploadsLess(t *testing.T) {
	tiny := t.TempDir()
	testdev.OK(t, writeRandom(t.Context(), tiny, "tiny"))
	for _, on := range backends {
		t.Run(on, func(t *testing.T) {
			o := options{dir: tiny, backend: on, tokens: 8, budget: 400 << 10}
			want, plain := tokensOf(t, o, []int{1, 2})
			o.compress = true
			got, r := tokensOf(t, o, []int{1, 2})
			before, _, _, _ := plain.perToken()
			if uploaded, least, _, _ := r.perToken(); !slices.Equal(got, want) || uploaded >= before || uploaded < least {
				t.Errorf("got %v and\n%v\nwant %v and fewer bytes than\n%v", got, r, want, plain)
			}
		})
	}
}

func TestCompressionLeavesOtherTypesPlain(t *testing.T) {
	wide := small
	wide.Vocabulary = 2000 // small tensors would not shrink
	for typ, name := range typeNames {
		_, r := tokensOf(t, options{dir: writeModel(t, wide, dtype(typ), 1), backend: "sim", tokens: 1, compress: true}, []int{1})
		if coded := r.weights.coded > 0; coded != (dtype(typ) == bfloat16Type) {
			t.Errorf("%s: %+v", name, r.weights)
		}
	}
}

// The bounds lie around the figures of SmolLM2-135M's matrices, which are 3.2% and 0.03%.
func TestRandomExponentsSpreadAsRealOnesDo(t *testing.T) {
	const n = 1 << 20
	var counts [256]int
	for random, i := rand.New(rand.NewPCG(1, 2)), 0; i < n; i++ {
		counts[drawWeight(random, randomModels["7b"].Hidden)>>7&0xff]++
	}
	for size, want := range map[int][2]float64{7: {3, 3.5}, 15: {0.02, 0.04}} {
		most := 0
		for lo := range len(counts) - size {
			inside := 0
			for _, count := range counts[lo : lo+size] {
				inside += count
			}
			most = max(most, inside)
		}
		if got := 100 * float64(n-most) / n; got < want[0] || got > want[1] {
			t.Errorf("%.3f%% lie outside the best %d exponents, want %v", got, size, want)
		}
	}
}

func TestGenerationEndsAtTheEndToken(t *testing.T) {
	c, prompt := small, []int{1}
	all := loadReference(t, writeModel(t, c, float32Type, 1)).generate(prompt, 3)
	c.EOS = tokens{all[2]}
	got, _ := tokensOf(t, options{dir: writeModel(t, c, float32Type, 1), backend: "sim", tokens: 10}, prompt)
	if want := all[:slices.Index(all, all[2])+1]; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestHalves(t *testing.T) {
	for bits, want := range map[uint16]float64{0x3c00: 1, 0xc500: -5, 0x0001: 0x1p-24, 0x7bff: 65504, 0xfc00: math.Inf(-1)} {
		if got := float16Type.at([]byte{byte(bits), byte(bits >> 8)}, 0); float64(got) != want {
			t.Errorf("%#x is %v, want %v", bits, got, want)
		}
	}
}

func TestBadFlags(t *testing.T) {
	for args, want := range map[string]error{
		"": errUsage, "-random huge": errUsage, "-random tiny -model x": errUsage, "-random tiny -tokens 0": errUsage, "-random tiny x": errUsage,
		"-random tiny -backend mixed": errUsage, "-random tiny -backend tpu": backend.ErrUnknown, "-model missing": os.ErrNotExist,
		"-random tiny -tokens 5000": errModel, "-random tiny -backend sim -budget 8KiB": tracker.ErrOutOfMemory,
	} {
		testdev.Is(t, args, run(t.Context(), strings.Fields(args), io.Discard), want)
	}
}

var smolLM2 = flag.String("smollm2", "", "the folder of HuggingFaceTB/SmolLM2-135M-Instruct")

// testdata/make.py wrote the expected tokens, with the transformers library in float32.
func TestRealModelEqualsTransformers(t *testing.T) {
	if *smolLM2 == "" {
		t.Skip("it needs -smollm2")
	}
	var cases []struct {
		Prompt string
		Tokens []int
	}
	testdev.OK(t, json.Unmarshal(testdev.Must(os.ReadFile("testdata/smollm2.json"))(t), &cases))
	const quarter = 64 << 20
	text := testdev.Must(readTokenizer(*smolLM2))(t)
	for _, c := range cases {
		o := options{dir: *smolLM2, backend: "opencl", tokens: 32, budget: quarter, hostBudget: quarter}
		got, r := tokensOf(t, o, testdev.Must(text.encode(c.Prompt))(t))
		if t.Logf("%q\n%v", c.Prompt, r); !slices.Equal(got, c.Tokens) || r.last.hostPeak > quarter {
			t.Errorf("got %v, want %v", got, c.Tokens)
		}
	}
}
